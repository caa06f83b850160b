"""Runs the scripts that use `fixtures/resume/journal.py`, and reads what they wrote down."""

import fcntl
import hashlib
import json
import os
import pickle
import shutil
import tempfile
from pathlib import Path

from support.sandbox import ROOT, Sandbox, wait_for

FIXTURES = ROOT / "tests/fixtures"
ADAPTERS = sorted(x.stem.removeprefix("by_") for x in FIXTURES.glob("adapters/by_*.py"))


def copy_scripts(folder):
    """They are the user's own code there, and a test may edit them."""
    for source in ("adapters", "libraries"):
        shutil.copytree(FIXTURES / source, folder, dirs_exist_ok=True)
    shutil.copy(FIXTURES / "resume/journal.py", folder)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


class Journal:
    """Of one run, which must get `env`."""

    def __init__(self, box, faults="", pause=0.05):
        self._folder = Path(tempfile.mkdtemp(prefix="journal-", dir=box.root))
        (self._folder / "entries").touch()
        self.env = {
            "JOURNAL": str(self._folder),
            "FAULTS": faults,
            "PAUSE": str(pause),
            "HF_HOME": str(box.root / "huggingface"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        self.result = None

    def entries(self, kind, **wanted):
        whole_lines = (self._folder / "entries").read_text().split("\n")[:-1]
        wanted = {"kind": kind, **wanted}.items()
        return [x for x in map(json.loads, whole_lines) if wanted <= x.items()]

    def beginnings(self, **wanted):
        """The step at which each attempt's training began."""
        return [x["step"] for x in self.entries("begin", rank=0, **wanted)]

    def results(self):
        """The last that each rank wrote under each name."""
        return {(x["name"], x["rank"]): x["value"] for x in self.entries("result")}

    def wait_for(self, condition, launcher):
        wait_for(lambda: condition() or launcher.process.poll() is not None)
        assert condition(), launcher.so_far()

    def wait_for_fault(self, number, launcher):
        self.wait_for((self._folder / f"fault-{number}").exists, launcher)


def follow(box, *command, faults="", pause=0.05, code=0, env=None):
    """The journal of one `paceline` command, with its `result`."""
    journal = Journal(box, faults, pause)
    journal.result = box.paceline(*command, env={**journal.env, **(env or {})}, code=code)
    return journal


def unbroken(*arguments):
    """The results of a run with no fault and no `--resume`. All test processes share them."""
    name = hashlib.sha256(repr(arguments).encode()).hexdigest()
    with open(Sandbox.shared / name, "a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not file.seek(0, os.SEEK_END):
            pickle.dump(_run_unbroken(*arguments), file)
        file.seek(0)
        return pickle.load(file)


def _run_unbroken(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        box = Sandbox(Path(folder))
        copy_scripts(box.work)
        box.exit_quickly()
        try:
            results = follow(box, "run", *arguments, pause=0).results()
        finally:
            box.clean_up()
    assert results
    return results


def kill_each(box, script, *cases, procs=1, options=("--resume", "--grace", 1)):
    """Each must go on from where it was, and end as if unbroken. Returns rank 0's results."""
    arguments = ("--procs", procs, script, *cases)
    expected = unbroken(*arguments)
    found = follow(box, "run", *options, "--max-restarts", len(cases), *arguments, faults="kill")
    results = found.results()
    differing = {x for x in {*expected, *results} if expected.get(x) != results.get(x)}
    assert {x: results.get(x) for x in differing} == {x: expected.get(x) for x in differing}
    assert [x for x in cases if found.beginnings(name=x)[-1] == 0] == [], found.result
    return {case: results[case, 0] for case in cases}


def samples_learned(*journals):
    """Those of the steps that were kept, over all attempts of these runs."""
    steps = []
    for journal in journals:
        for begin in journal.entries("begin", rank=0):
            steps = [x for x in steps if x["step"] <= begin["step"]]
            steps += journal.entries("step", attempt=begin["attempt"])
    return sorted(sample for step in steps for sample in step["samples"])
