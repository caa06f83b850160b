"""For the tests of resuming. Their scripts are in `fixtures/resume`."""

import json
import re

import torch

from support.sandbox import ROOT, wait_for

CHECKPOINT, TRAINER, LIGHTNING = (
    str(ROOT / f"tests/fixtures/resume/with_{name}.py")
    for name in ("checkpoint", "trainer", "lightning")
)


def settings(result, faults="", **variables):
    """The variables for a run that stores its weights under the name `result`."""
    texts = {name: x if isinstance(x, str) else json.dumps(x) for name, x in variables.items()}
    return {"RESULT": result, "FAULTS": faults, **texts}


def flags(script, procs=2):
    return ("--procs", procs, "--max-restarts", 20, *(() if script == CHECKPOINT else ["--resume"]))


def undisturbed(box, script, *arguments, **variables):
    return box.run(*arguments, script, env=settings("expected", **variables))


def largest_difference(box, name="weights"):
    expected, found = (torch.load(box.work / f"{x}-{name}.pt") for x in ("expected", "found"))
    assert expected.keys() == found.keys()
    return max(float((expected[key] - found[key]).abs().max()) for key in expected)


def resumed_steps(result):
    return [int(step) for step in re.findall(r"resumed at step (\d+)", result.err)]


def stop_at_the_hang(box, launcher):
    """A rank sleeps in the middle of a step, so only snapshots can keep the steps before it."""
    wait_for(lambda: (box.work / "hanging").exists() or launcher.process.poll() is not None)
    box.paceline("stop", launcher.run_id)
    return launcher.finish(143)
