"""What is done on the hosts while no watcher is there: `doctor`, and `rm`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from paceline.agent.formats.agent_config import AgentConfig
from paceline.agent.system import results
from paceline.backends.base import Finding
from paceline.backends.ssh import meeting, site
from paceline.backends.ssh.launcher import run_folder
from paceline.backends.ssh.on_host import agents, installing


def examine(handle: Mapping[str, Any], config: AgentConfig) -> Iterator[Finding]:
    place = site.parse(handle["site"])
    visits = meeting.visits_to(place)
    try:
        meeting.on_each(visits, lambda visit: visit.log_in([place.folder, handle["output_dir"]]))
        if len(visits) > 1:
            meeting.find_addresses(visits, config.port)
    finally:
        meeting.close(visits)
    good = [visit for visit in visits if visit.is_good]
    for visit in visits:
        if visit.error:
            finding = Finding.of("hosts", visit.error)
            yield finding._replace(state="warning") if len(good) >= config.min_nodes else finding
        elif visit.facts:
            reached = f", and the others reach it at {visit.address}" if good[1:] else ""
            yield Finding("ok", "hosts", f"{visit.session.name} has {visit.facts.python}{reached}")


def find_a_result(
    handle: Mapping[str, Any], run_id: str, addresses: Sequence[str], submitted: Mapping[str, str]
) -> str:
    """`HOST:PATH` of a file that `remove` would delete and that the job has saved, or nothing."""
    if not addresses:
        return ""
    place, found = site.parse(handle["site"]), {}

    def look(visit: meeting.Visit) -> None:
        visit.log_in([])
        if path := visit.session.call(results.one_of, run_folder(place, visit, run_id), submitted):
            found[visit.node] = f"{visit.session.name}:{path}"

    with _visiting(place, addresses) as visits:
        meeting.on_each(visits, look)
    return found[min(found)] if found else ""


def remove(handle: Mapping[str, Any], run_id: str, addresses: Sequence[str]) -> None:
    """`addresses`: see `HostsState`."""
    if not addresses:
        return
    place = site.parse(handle["site"])

    def kill(visit: meeting.Visit) -> None:
        visit.log_in([])
        visit.session.call(agents.kill, run_folder(place, visit, run_id), visit.node)

    with _visiting(place, addresses) as visits:
        meeting.on_each(visits, kill)  # on all, before a folder goes that they may share
        meeting.on_each(
            visits, lambda x: x.session.call(installing.remove, run_folder(place, x, run_id))
        )


@contextlib.contextmanager
def _visiting(place: site.SshSettings, addresses: Sequence[str]) -> Iterator[list[meeting.Visit]]:
    """The hosts that the run has used. None of them may fail."""
    visits = [visit for visit in meeting.visits_to(place) if addresses[visit.node]]
    try:
        yield visits
    finally:
        meeting.close(visits)
    if not all(visit.is_good for visit in visits):
        raise meeting.failure(visits)
