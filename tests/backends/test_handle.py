"""The file that finds a remote job again."""

import json

from paceline.backends.slurm.backend import Slurm


def test_two_processes_lose_none_of_each_others_facts(tmp_path):
    first, second = Slurm(tmp_path), Slurm(tmp_path)
    first.update_handle(name="x")
    second.update_handle(stopped=True)
    first.update_handle(id="7")
    stored = json.loads((tmp_path / "handle.json").read_text())
    assert stored == {"format": 1, "name": "x", "stopped": True, "id": "7"}
