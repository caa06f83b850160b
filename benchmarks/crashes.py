"""The share of time spent training while workers crash on a seeded schedule. Prints Markdown."""

import argparse
import contextlib
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from elastic import TUNED
from harness import BIN, TORCHRUN_AT_ITS_BEST, WORKLOADS, Steps, launched
from paceline.agent.system.network import free_port

NODES, PAUSE = 3, 20


def schedule(seconds: float, seed: int) -> list[tuple[float, int]]:
    """When which rank is killed."""
    chance = random.Random(seed)
    times = sorted(chance.uniform(0, seconds) for _ in range(round(seconds / PAUSE)))
    return [(moment, chance.randrange(NODES)) for moment in times]


def measure(launcher: list[str], seconds: float, seed: int, folder: Path) -> tuple[float, int]:
    """The share, counted from the command, and the crashes. One that is due in a restart waits."""
    steps = Steps(folder / "steps")
    env = {**TORCHRUN_AT_ITS_BEST, "STEP_LOG": str(steps.path), "PACELINE_HOME": str(folder)}
    command = [*launcher, f"--nnodes={NODES}", "--max-restarts=1000", "--rdzv-backend=c10d"]
    command += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", str(WORKLOADS / "resuming.py")]
    env["OMP_NUM_THREADS"] = "1"
    crashes = 0
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(folder))
        began = time.monotonic()
        for _ in range(NODES):
            stack.enter_context(launched(command, env, folder / "output"))
        for due, rank in schedule(seconds, seed):
            pids = steps.first_by_new_workers(NODES)[1]
            time.sleep(max(began + due - time.monotonic(), 0))
            if time.monotonic() < began + seconds:
                steps.refresh()
                os.kill(pids[rank], signal.SIGKILL)
                crashes += 1
        time.sleep(max(began + seconds - time.monotonic(), 0))
    steps.refresh()
    first = [
        (pid, moment) for rank, pid, moment in steps.seen if not rank and moment < began + seconds
    ]
    training = sum(b - a for (one, a), (other, b) in itertools.pairwise(first) if one == other)
    return training / seconds, crashes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=int(os.environ.get("SEED", 0)))
    args = parser.parse_args()
    launchers = {
        "Paceline": [str(BIN / "paceline"), "torchrun"],
        "torchrun": [sys.executable, "-m", "torch.distributed.run", f"--rdzv-conf={TUNED}"],
    }
    print("| Launcher | Crashes | Time spent training |\n| --- | --- | --- |")
    for name, launcher in launchers.items():
        with tempfile.TemporaryDirectory() as folder:
            share, crashes = measure(launcher, args.seconds, args.seed, Path(folder))
        print(f"| {name} | {crashes} | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()
