"""Stored records outlive changes to their classes."""

from typing import NamedTuple

import pytest

from paceline.agent.formats import codec
from paceline.agent.formats.memory import Hold, RestartHistory
from paceline.agent.formats.protocol import Verdict
from paceline.agent.formats.revision import File, Revision
from paceline.agent.saved_files.folder import Copy, CopyRecord, Stamp
from paceline.backends.ssh.hosts_state import HostsState
from paceline.backends.ssh.site import SshSettings
from paceline.job.hosts import Host


@codec.stored_as("memory")
class Renamed(NamedTuple):
    idle: int
    added: int = 7


def test_a_record_can_be_renamed_and_can_gain_a_field():
    assert codec.parser(Renamed)({"type": "memory", "idle": 2}) == (2, 7)
    assert codec.to_json(Renamed(2))["type"] == "memory"


@pytest.mark.parametrize(
    "data",
    [{"type": "memory"}, {"type": "renamed", "idle": 2}, {"type": "memory", "idle": 2, "x": 1}],
)
def test_a_missing_field_another_tag_and_an_unknown_field_are_refused(data):
    with pytest.raises(codec.MalformedError):
        codec.parser(Renamed)(data)


def test_every_stored_record_declares_the_tag_that_was_released():
    kinds = (
        Hold,
        RestartHistory,
        Verdict,
        File,
        Revision,
        Copy,
        CopyRecord,
        Stamp,
        SshSettings,
        HostsState,
        Host,
    )
    released = "hold memory verdict file revision copy record stamp site standing host"
    assert [kind._stored_as for kind in kinds] == released.split()
