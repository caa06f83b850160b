"""Plays the inputs in fixtures/hangs."""

import json

from support.sandbox import ROOT

INPUTS = ROOT / "tests/fixtures/hangs"


def play(box, ranks, expected, *options, healthy=None):
    """`expected`: for each command, its kind, its culprit or a list of suspects, and some words."""
    commands = [*expected, *filter(None, [healthy])]
    options = (
        "--procs",
        ranks,
        "--max-restarts",
        len(commands) - 1,
        "--restart-delay",
        0,
        *options,
    )
    result = box.run(
        *options, INPUTS / "play.py", json.dumps(commands), code=0 if healthy else None
    )
    failures = box.json("report")["failures"]
    assert len(failures) == len(expected), result
    for failure, (command, (kind, who, *words)) in zip(failures, expected.items(), strict=True):
        suspects = [suspect["rank"] for suspect in failure["suspects"]]
        assert (failure["kind"], suspects or failure["rank"]) == (kind, who), (command, failure)
        assert not suspects or failure["rank"] is None
        told = f"{failure['message']}\n{failure['traceback']}"
        assert all(some in told for some in words), (command, told)
    return failures
