"""The file that finds a remote job again, and how such a job is stopped."""

import json

from paceline.agent.formats.events import SaveUnderWay
from paceline.backends import remote
from paceline.backends.run_folder import RunFolder
from paceline.backends.slurm.backend import Slurm


def test_two_processes_lose_none_of_each_others_facts(tmp_path):
    first, second = Slurm(RunFolder(tmp_path)), Slurm(RunFolder(tmp_path))
    first.update_handle(name="x")
    second.update_handle(stopped=True)
    first.update_handle(id="7")
    stored = json.loads((tmp_path / "handle.json").read_text())
    assert stored == {"format": 1, "name": "x", "stopped": True, "id": "7"}


def test_a_stop_does_not_cancel_a_job_that_is_writing_its_last_state(tmp_path, monkeypatch):
    class SlowDisk(Slurm):
        shortest_pause = longest_pause = 0
        looks_left = 4

        def send_command(self, command):
            self.platform_log.add(SaveUnderWay(seconds=60.0))

        def observe(self):
            self.looks_left -= 1
            return remote.Observation("running" if self.looks_left > 0 else "stopped")

        def cancel(self):
            cancelled_with.append(self.state)

    cancelled_with = []
    monkeypatch.setattr(remote, "_STOP_MARGIN", 0)
    backend = SlowDisk(RunFolder(tmp_path))
    backend.update_handle(grace=0)
    backend.stop()
    assert cancelled_with == ["stopped"]
