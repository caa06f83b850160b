"""What a released version left on disk for a trainer still loads.

The samples in `fixtures/trainers-format-1` are of the scripts in `fixtures/adapters`. In a list of
checkpoints, `$WORK` stands for the working folder.
"""

import shutil

import pytest

from support import journals
from support.journals import FIXTURES, follow, unbroken
from support.resuming import resumed_steps

pytestmark = [
    pytest.mark.slow,
    pytest.mark.quick_exit,
    pytest.mark.parametrize("library", ["trainer", "lightning"]),
]

SAMPLES = FIXTURES / "trainers-format-1"
RESUME = ("run", "--resume", "--output-dir", "out")


def test_a_snapshot_in_format_1(box, library):
    journals.copy_scripts(box.work)
    shutil.copytree(SAMPLES / f"{library}-snapshot", box.work / "out/paceline-snapshots")
    found = follow(box, *RESUME, f"by_{library}.py", pause=0)
    assert found.beginnings() == resumed_steps(found.result) == [10], found.result
    assert "from a snapshot" in found.result.err
    assert found.results() == unbroken(f"by_{library}.py")


def test_a_list_of_checkpoints_in_format_1(box, library):
    journals.copy_scripts(box.work)
    arguments = (f"by_{library}.py", "--save-every", 8)
    first = follow(box, *RESUME, *arguments, faults="raise:11", pause=0, code=1)
    shutil.rmtree(box.work / "out/paceline-snapshots")  # the checkpoint is the library's own
    text = (SAMPLES / f"{library}-list/0-checkpoints.json").read_text()
    box.write("out/paceline-snapshots/0-checkpoints.json", text.replace("$WORK", str(box.work)))
    second = follow(box, "restart", pause=0)
    assert second.beginnings() == resumed_steps(second.result) == [8], second.result
    assert second.entries("begin")[0]["weights"] == first.entries("step", step=9)[0]["weights"]
