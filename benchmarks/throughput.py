"""The steps a second that `--resume` keeps when nothing fails, beside torchrun. Prints Markdown.

A shared machine's speed drifts by a tenth, so launches that take turns cannot show 1%. Here both
jobs run at once, each on half of the cores, and they swap halves several times a second. Neither
is ever paused, so Paceline paces its snapshots as it always does. All of a job's processes and
threads are on its half, so work in the background counts in full.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from harness import BIN, WORKLOADS, Steps, family, launched, spread

CASES = {
    "trainer": ("`Trainer`, 60 MiB", "lm_trainer.py mini"),
    "lightning": ("Lightning, 60 MiB", "lm_lightning.py mini"),
    "checkpoint": ("`Checkpoint`, 60 MiB", "lm_checkpoint.py mini"),
    "tiny-trainer": ("`Trainer`, tiny", "hf_trainer.py"),
    "tiny-lightning": ("Lightning, tiny", "lightning_fit.py"),
    "gpt2-trainer": ("`Trainer`, 1.4 GiB", "lm_trainer.py gpt2"),
}
LAUNCHERS = {
    "resume": [str(BIN / "paceline"), "torchrun", "--resume"],
    "paceline": [str(BIN / "paceline"), "torchrun"],
    "torchrun": [str(BIN / "torchrun")],
}
TURN = 0.2
"""Seconds."""
WARM_UP = 12
"""Steps, in which the snapshots' memory is prepared."""
SETTLING = 45
"""Seconds after those. By then Paceline has learnt the imports, and looks at the job less often."""


def start(stack: contextlib.ExitStack, launcher: str, workload: str, home: str, workers: int):
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    steps = Steps(Path(folder, "steps"))
    script, *arguments = workload.split()
    line = [*LAUNCHERS[launcher], "--standalone", f"--nproc-per-node={workers}", "--max-restarts=1"]
    line = ["env", "-C", folder, *line, str(WORKLOADS / script), *arguments]
    env = {"STEP_LOG": str(steps.path), "PACELINE_HOME": home, "OMP_NUM_THREADS": "1"}
    return steps, stack.enter_context(launched(line, env, Path(folder, "output")))


def pin(processes: list[psutil.Process], cores: list[int]) -> None:
    for process in processes:
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{process.pid}/task"):
                os.sched_setaffinity(int(thread), cores)


def share_the_cores(launchers: list[list[psutil.Popen]], seconds: float) -> None:
    """`launchers`: those of each job."""
    cores = sorted(os.sched_getaffinity(0))
    size = len(cores) // 2
    halves = [cores[:size], cores[size : 2 * size]]
    jobs = [[process for node in nodes for process in family(node)] for nodes in launchers]
    for _ in range(2 * round(seconds / TURN / 2)):
        for processes, half in zip(jobs, halves, strict=True):
            pin(processes, half)
        halves.reverse()
        time.sleep(TURN)


def steps_at(steps: Steps, moment: float) -> float:
    """With the share of the step that was under way."""
    times = [at for rank, _, at in steps.seen if rank == 0]
    done = sum(at <= moment for at in times)
    return done + (moment - times[done - 1]) / (times[done] - times[done - 1])


def rates(
    launchers: list[str], workload: str, home: str, options: argparse.Namespace
) -> list[float]:
    with contextlib.ExitStack() as stack:
        jobs = [start(stack, x, workload, home, options.workers) for x in launchers]
        logs, processes = [steps for steps, _ in jobs], [[process] for _, process in jobs]
        for steps in logs:
            steps.wait_for(WARM_UP)
        share_the_cores(processes, SETTLING)
        began = time.monotonic()
        share_the_cores(processes, options.seconds)
        ended = time.monotonic()
        for steps in logs:
            steps.refresh()
            steps.wait_for(steps.numbers[-1] + 2)
        return [(steps_at(x, ended) - steps_at(x, began)) / (ended - began) for x in logs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES)[:-1], help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3, help="launches of each pair")
    parser.add_argument("--seconds", type=float, default=30, help="measured in each")
    parser.add_argument("--workers", type=int, default=2, help="of each job")
    parser.add_argument(
        "--sides",
        nargs=2,
        choices=LAUNCHERS,
        default=["torchrun", "resume"],
        help="the same one twice shows the noise",
    )
    options = parser.parse_args()
    print(f"| Steps a second | {' | '.join(options.sides)} | Ratio |\n" + "| --- " * 4 + "|")
    for title, workload in (CASES[name] for name in options.cases):
        pairs = []
        with tempfile.TemporaryDirectory() as home:
            for number in range(options.rounds):
                order = -1 if number % 2 else 1
                pairs.append(rates(options.sides[::order], workload, home, options)[::order])
                print(title, pairs[-1], file=sys.stderr)
        medians = (f"{statistics.median(side):.3g}" for side in zip(*pairs, strict=True))
        ratio = spread([second / first for first, second in pairs], "x", digits=3)
        print(f"| {title} | {' | '.join(medians)} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
