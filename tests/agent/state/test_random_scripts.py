"""Wherever a script keeps its state, a killed run ends as the unbroken one. `SEED` changes them."""

import os
import re

import pytest

from support import journals, random_scripts
from support.journals import follow
from support.sandbox import Sandbox


def try_case(root, case):
    """Returns whether every restart went on from a snapshot, and what was wrong."""
    root.mkdir()
    box = Sandbox(root)
    journals.copy_scripts(box.work)
    box.script(case.source)
    box.exit_quickly()
    arguments, kills = ("--procs", case.procs, "train.py"), len(case.faults.split())
    line = ("run", "--resume", "--grace", 1, "--max-restarts", kills, *arguments)
    try:
        expected = follow(box, "run", *arguments, pause=0).results()
        found = follow(box, *line, faults=case.faults, code=None)
    finally:
        left = box.clean_up()
    results, said = found.results(), found.result.err
    assert left == [] and ("weights", 0) in expected and "SIGKILL" in said, found.result
    fell_back = 0 in found.beginnings()[1:]
    differing = sorted(x for x in {*expected, *results} if expected.get(x) != results.get(x))
    if found.result.code:
        return False, f"it failed: {found.result}"
    if differing:
        return not fell_back, f"these differ, by name and rank: {differing}"
    if fell_back and not re.search("starts at step 0|started over", said):
        return False, "it began at step 0 and did not say so"
    return not fell_back, None


@pytest.mark.parametrize(
    "count, seed",
    [
        pytest.param(6, "0", id="short", marks=pytest.mark.slow),
        pytest.param(
            60,
            os.environ.get("SEED", "1"),
            id="long",
            marks=[pytest.mark.soak, pytest.mark.timeout(7200)],
        ),
    ],
)
def test_no_script_ends_differently_and_most_resume(tmp_path, count, seed):
    resumed, wrong = 0, []
    for number, case in enumerate(random_scripts.cases(seed, count)):
        folder = tmp_path / str(number)
        has_resumed, flaw = try_case(folder, case)
        resumed += has_resumed
        print(number, "resumed:" if has_resumed else "fell back:", case.summary)
        if flaw:
            wrong.append(f"{folder}/work/train.py ({case.summary}): {flaw}")
    print(f"seed {seed}: {resumed} resumed, {count - resumed} fell back, {len(wrong)} were wrong")
    assert not wrong, "\n".join(wrong)
    assert 2 * resumed >= count
