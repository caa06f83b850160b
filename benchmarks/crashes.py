"""The share of time that goes to steps that are kept, while workers are killed. Prints Markdown.

Paceline gets no checkpoint settings. Under torchrun the same script saves at the interval that is
best for that rate of failures (Young, 1974), from the cost of a save as it is measured here.
"""

import argparse
import contextlib
import math
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness import BIN, FRESH_STORE, WORKLOADS, Steps, launched

WORKERS, PAUSE = 2, 20
SCRIPTS = {"`Checkpoint`": "resuming", "`Trainer`": "hf_trainer", "Lightning": "lightning_fit"}
TRIAL_INTERVAL = 50


class Step(NamedTuple):
    number: int
    seconds: float
    """Since the step before it. 0 for a worker's first."""


class Outcome(NamedTuple):
    share: float
    kept_a_second: float
    repeated_for_each_kill: float


@contextlib.contextmanager
def training(launcher: list[str], script: str, every: int = 0) -> Iterator[Steps]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        steps = Steps(Path(folder, "steps"))
        env = {"STEP_LOG": str(steps.path), "PACELINE_HOME": folder, "SAVE_EVERY": str(every)}
        command = [*launcher, f"--nproc-per-node={WORKERS}", "--max-restarts=1000"]
        command.append(str(WORKLOADS / f"{script}.py"))
        with launched(command, {**FRESH_STORE, **env}, Path(folder, "output")):
            yield steps


def of_rank_0(steps: Steps, until: float) -> list[Step]:
    steps.refresh()
    found, before = [], (0, 0.0)
    for (rank, pid, moment), number in zip(steps.seen, steps.numbers, strict=True):
        if rank == 0 and moment <= until:
            found.append(Step(number, moment - before[1] if pid == before[0] else 0.0))
            before = (pid, moment)
    return found


def follows_a_save(step: Step, every: int) -> bool:
    return bool(every) and step.number % every == 1


def best_interval(launcher: list[str], script: str) -> int:
    with training(launcher, script, TRIAL_INTERVAL) as steps:
        steps.first_by_new_workers(WORKERS)
        time.sleep(8)
        taken = of_rank_0(steps, time.monotonic())[TRIAL_INTERVAL + 1 :]
    usual = statistics.mean(x.seconds for x in taken if not follows_a_save(x, TRIAL_INTERVAL))
    saving = statistics.median(x.seconds for x in taken if follows_a_save(x, TRIAL_INTERVAL))
    return max(round(math.sqrt(2 * max(saving - usual, 0) * PAUSE) / usual), 2)


def measure(launcher: list[str], script: str, every: int, kills: int, seed: int) -> Outcome:
    """From the first step. A kill that falls due in a restart waits for its end."""
    chance, seconds = random.Random(seed), kills * PAUSE
    with training(launcher, script, every) as steps:
        began, pids = steps.first_by_new_workers(WORKERS)
        for kill in range(kills):
            due = began + (kill + chance.uniform(0.25, 0.5)) * PAUSE
            time.sleep(max(due - time.monotonic(), 0))
            steps.refresh()
            os.kill(pids[chance.randrange(WORKERS)], signal.SIGKILL)
            pids = steps.first_by_new_workers(WORKERS)[1]
        time.sleep(max(began + seconds - time.monotonic(), 0))
        taken = of_rank_0(steps, began + seconds)
    last_takes = {step.number: step for step in taken}
    kept = [step for number, step in last_takes.items() if number <= taken[-1].number]
    # A save is no training, and a worker's first step has no time of its own.
    plain = [x.seconds for x in kept if x.seconds and not follows_a_save(x, every)]
    share = len(kept) * statistics.mean(plain) / seconds
    return Outcome(share, len(kept) / seconds, (len(taken) - len(kept)) / kills)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seed", type=int, default=int(os.environ.get("SEED", 0)))
    args = parser.parse_args()
    ours = [str(BIN / "paceline"), "torchrun", "--resume"]
    theirs = [sys.executable, "-m", "torch.distributed.run"]
    print("| Script | Launcher | Time on kept steps | Kept steps a second | Steps lost in a kill |")
    print("| --- | --- | --- | --- | --- |")
    for title, script in SCRIPTS.items():
        best = best_interval(theirs, script)
        sides = {"Paceline": (ours, 0), f"torchrun, saving every {best} steps": (theirs, best)}
        for name, (launcher, every) in sides.items():
            share, rate, repeated = measure(launcher, script, every, args.kills, args.seed)
            print(f"| {title} | {name} | {share:.1%} | {rate:.1f} | {repeated:.1f} |", flush=True)


if __name__ == "__main__":
    main()
