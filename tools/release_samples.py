"""Runs a release, and keeps what it stored in tests/fixtures/releases: release_samples.py COMMIT"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "tests/fixtures/releases"
PLACE = Path("/tmp/paceline-sample")
"""The samples name it in their paths, and the tests put their own folder in its place."""
TRAININGS = {"checkpoint": ["--procs=2"], "hugging_face": ["--resume"], "pl": ["--resume"]}


def paceline(folder: str, *words: str, code: int = 0, **variables: str) -> str:
    work = PLACE / folder / "work"
    if not work.exists():
        shutil.copytree(SAMPLES / "scripts", work)
    env = {
        "PATH": f"{PLACE}/venv/bin:{os.defpath}",
        "PACELINE_HOME": str(PLACE / folder / "home"),
        "PYTHONPATH": str(PLACE / "src"),
        "PYTHONDONTWRITEBYTECODE": "1",
        "HF_HUB_OFFLINE": "1",
    }
    command = [f"{PLACE}/venv/bin/python", "-m", "paceline", *words]
    done = subprocess.run(command, cwd=work, env=env | variables, capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done.stdout


def plain() -> dict[str, Any]:
    """A run of two nodes that fails once, a comparison and a baseline, and how they were shown."""
    paceline("plain", "run", "--name=stored", "--nodes=2", "--max-restarts=1", "-f", "job.yaml")
    paceline("plain", "check", "--record", "-f", "job.yaml")
    varied = ("--vary=loss=1,2", "--repeats=2", "--metric=loss")
    paceline("plain", "compare", *varied, "-f", "job.yaml")
    comparison = next(PLACE.glob("plain/home/comparisons/*")).stem
    commands = ["status stored", "why stored", "report stored", f"report {comparison}", "ls"]
    logs = paceline("plain", "logs", "stored")
    shown = {x: json.loads(paceline("plain", *x.split(), "--json")) for x in commands}
    return {"json": shown, "logs": logs}


def training(name: str) -> dict[str, Any]:
    """A run that has failed after step 10, and the weights of one that has not."""
    words = ("run", "--cold", "--max-restarts=0", *TRAININGS[name], f"{name}.py")
    paceline(name, *words, code=1, FAIL_AT="10")
    printed = paceline(f"{name}-unbroken", *words).partition("[0] weights ")[2]
    return {"weights": json.loads(printed.partition("\n")[0])}


def main(commit: str) -> None:
    PLACE.mkdir()
    try:
        source = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=source, cwd=PLACE, check=True)
        (PLACE / "venv").symlink_to(sys.prefix)
        resumes = "--resume" in paceline("plain", "run", "--help")
        left_out = shutil.ignore_patterns("cache", *os.listdir(SAMPLES / "scripts"))
        for name in ("plain", *(x for x in TRAININGS if resumes or "--resume" not in TRAININGS[x])):
            expected = plain() if name == "plain" else training(name)
            (PLACE / name / "expected.json").write_text(json.dumps(expected, indent=1))
            shutil.copytree(PLACE / name, SAMPLES / commit / name, ignore=left_out)
    finally:
        shutil.rmtree(PLACE)


if __name__ == "__main__":
    main(sys.argv[1])
