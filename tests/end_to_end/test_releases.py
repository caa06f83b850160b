"""What each release stored opens whole. `tools/release_samples.py` has made the samples."""

import json
import shutil
import sys

import pytest

from support.resuming import resumed_steps
from support.sandbox import ROOT
from support.stored import without_newer_keys

SAMPLES = ROOT / "tests/fixtures/releases"
RELEASES = ["1d40fcb", "52fe9bd"]


def lay_out(box, release, name):
    """As if that release had run in this sandbox. Returns what it showed then."""

    def moved(text):
        text = text.replace(f"/tmp/paceline-sample/{name}", str(box.root))
        return text.replace("/tmp/paceline-sample/venv", sys.prefix)

    shutil.copytree(SAMPLES / "scripts", box.work, dirs_exist_ok=True)
    shutil.copytree(SAMPLES / release / name, box.root, dirs_exist_ok=True)
    expected = json.loads((box.root / "expected.json").read_text())
    if name != "plain":
        for path in box.root.rglob("*.json"):
            path.write_text(moved(path.read_text()))
    return expected


@pytest.mark.slow
@pytest.mark.quick_exit
@pytest.mark.parametrize("release", RELEASES)
def test_runs_and_a_comparison_are_shown_as_they_were(box, release):
    expected = lay_out(box, release, "plain")
    for command, shown in expected["json"].items():
        assert without_newer_keys(box.json(*command.split()), shown) == shown, command
    logs = box.paceline("logs", "stored")
    for rank in ("[0]", "[1]"):  # those releases showed one node after the other
        then, now = (
            [x for x in text.split("\n") if rank in x] for text in (expected["logs"], logs.out)
        )
        assert now == then != []
    assert "bad batch" in box.paceline("report", "stored", "--output=-").out


@pytest.mark.slow
@pytest.mark.quick_exit
@pytest.mark.parametrize("release", RELEASES)
def test_a_baseline_holds(box, release):
    lay_out(box, release, "plain")
    lines = box.json("check", "-f", "job.yaml")["metrics"]
    assert [(x["metric"], x["baseline"]) for x in lines] == [("accuracy", 0.9), ("loss", 0.25)]
    box.paceline("check", "-f", "job.yaml", env={"PENALTY": "0.1"}, code=1)


@pytest.mark.slow
@pytest.mark.quick_exit
@pytest.mark.parametrize(
    ("release", "name", "step"),
    [
        ("1d40fcb", "checkpoint", 7),
        *(("52fe9bd", x, step) for x in ("checkpoint", "hugging_face", "pl") for step in (7, 10)),
    ],
)
def test_a_failed_training_goes_on_to_the_weights_of_an_unbroken_one(box, release, name, step):
    """Step 7 is in a checkpoint, and step 10 in a snapshot."""
    expected = lay_out(box, release, name)
    for snapshot in box.root.rglob("*.snapshot") if step == 7 else ():
        snapshot.unlink()
    result = box.paceline("restart")
    assert resumed_steps(result) == [step], result
    if (name, step) == ("pl", 7):
        return  # Lightning's own checkpoint holds no random state, and no place in the data
    (weights,) = (json.loads(x[8:]) for x in result.lines() if x.startswith("weights "))
    assert weights == pytest.approx(expected["weights"], abs=1e-5)
