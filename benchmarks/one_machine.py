"""The start and the memory of small jobs, beside torchrun as people run it. Prints Markdown."""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from harness import BIN, FRESH_STORE, WORKLOADS, Steps, launched, memory, spread

WORKERS = 4
SETTLE = 6.0

TORCHRUN, FIRST, LATER = "torchrun", "first launch", "later launch"

# What is measured, in which of our launches, and its unit.
ROWS = [
    ("From the command to the first step, in a first launch", "start", FIRST, " s"),
    ("The same, in a later launch", "start", LATER, " s"),
    ("Memory of all processes (PSS)", "memory", LATER, " MB"),
    ("The same, in a first launch", "memory", FIRST, " MB"),
]


def measure(command: list[str], env: dict[str, str], folder: Path) -> dict[str, float]:
    steps = Steps(folder / "steps")
    began = time.monotonic()
    with launched(command, {**env, "STEP_LOG": str(steps.path)}, folder / "output") as launcher:
        first, _ = steps.first_by_new_workers(WORKERS)
        time.sleep(SETTLE)
        return {"start": first - began, "memory": memory(launcher)}


def compare(workload: str, rounds: int) -> None:
    shared = ["--nproc-per-node", str(WORKERS), "--max-restarts", "2"]
    shared.append(str(WORKLOADS / f"{workload}.py"))
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for round in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            ours = ([str(BIN / "paceline"), "run", *shared], {"PACELINE_HOME": folder})
            launches = {FIRST: ours, LATER: ours}
            theirs = {TORCHRUN: ([str(BIN / "torchrun"), *shared], FRESH_STORE)}
            for name, launch in (launches | theirs if round % 2 else theirs | launches).items():
                found = measure(*launch, Path(folder))
                print(workload, round, name, found, file=sys.stderr)
                for figure, value in found.items():
                    results[name][figure].append(value)

    print(f"\n### {workload}\n\n| | torchrun | Paceline | Ratio |\n| --- | --- | --- | --- |")
    for title, figure, launch, unit in ROWS:
        base, own = results[TORCHRUN][figure], results[launch][figure]
        ratio = statistics.median(own) / statistics.median(base)
        print(
            f"| {title} | {spread(base, unit)} | {spread(own, unit)} | {ratio:.2f}x |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["ddp", "hf_trainer", "lightning_fit"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for workload in arguments.workloads:
        compare(workload, arguments.rounds)


if __name__ == "__main__":
    main()
