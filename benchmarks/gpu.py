"""What snapshots and a kill cost a Llama of 1.1 billion parameters on one GPU. In Markdown."""

import argparse
import itertools
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from harness import BIN, FRESH_STORE, WORKLOADS, Steps, launched

LAUNCHERS = {
    "torchrun": [sys.executable, "-m", "torch.distributed.run", "--standalone"],
    "Paceline": [str(BIN / "paceline"), "run", "--resume", "--procs", "1"],
}
LOOPS = ("trainer", "lightning", "checkpoint")
WARM_UP = 3
"""Steps."""
SETTLING = 18
"""Seconds, in which both slots of memory are prepared. They count only for the longest step."""


def notes_of(steps: Steps, pid: int) -> dict[str, float]:
    lines = map(str.split, Path(f"{steps.path}.notes").read_text().splitlines())
    return {name: float(value) for writer, name, value in lines if int(writer) == pid}


def measure(launcher: str, loop: str, seconds: float, folder: Path) -> list[str]:
    steps = Steps(folder / "steps")
    line = [*LAUNCHERS[launcher], "--max-restarts", "1", str(WORKLOADS / "llama.py"), loop]
    env = {**FRESH_STORE, "STEP_LOG": str(steps.path), "PACELINE_HOME": str(folder)}
    with launched(["env", "-C", str(folder), *line], env, folder / "output"):
        steps.wait_for(WARM_UP)
        time.sleep(SETTLING if launcher == "Paceline" else 0)
        rate = steps.rate(seconds)
        times = [b[2] - a[2] for a, b in itertools.pairwise(steps.seen[WARM_UP - 1 :])]
        old, reached, killed = steps.seen[-1][1], steps.numbers[-1], time.monotonic()
        os.kill(old, signal.SIGKILL)
        stepped, pids = steps.first_by_new_workers(1)
        first = steps.numbers[[pid for _, pid, _ in steps.seen].index(pids[0])]
        steps.wait_for(first + 1)
        before, after = notes_of(steps, old), notes_of(steps, pids[0])
    moments = [killed, after["imported"], after["built"], after["restored"], stepped]
    return [
        f"{rate:.3f}",
        f"{statistics.median(times):.3f} s, {max(times):.3f} s",
        f"{before['memory'] / 2**30:.2f}, {after['memory'] / 2**30:.2f} GiB",
        " + ".join(f"{b - a:.1f}" for a, b in itertools.pairwise(moments))
        + f" = {stepped - killed:.1f} s",
        f"{reached + 1 - first} of {reached}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loops", nargs="*", default=LOOPS)
    parser.add_argument("--seconds", type=float, default=18)
    options = parser.parse_args()
    print(
        "| Loop | Launcher | Steps a second | Median and longest step | Peak GPU memory, before "
        "and after | Kill to a step: start + build + restore + step | Steps lost |"
    )
    print("| --- " * 7 + "|")
    for loop, launcher in itertools.product(options.loops, LAUNCHERS):
        with tempfile.TemporaryDirectory() as folder:
            row = measure(launcher, loop, options.seconds, Path(folder))
        print("| " + " | ".join([loop, launcher, *row]) + " |", flush=True)


if __name__ == "__main__":
    main()
