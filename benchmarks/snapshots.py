"""What snapshots cost when nothing fails, and what they save with a large state. In Markdown."""

import argparse
import os
import random
import signal
import statistics
import sys
import time

from crashes import SCRIPTS, WORKERS, of_rank_0, training
from harness import BIN, spread

LARGE = "large_state"
WITH = [str(BIN / "paceline"), "run", "--resume"]
WITHOUT = [str(BIN / "paceline"), "run", "--env", "NO_SNAPSHOTS=1"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
SAVE_EVERY = 10


def rate(launcher: list[str], script: str) -> float:
    """After both buffers have been mapped, which a run does once."""
    warm_up, seconds = (12, 25) if script == LARGE else (100, 5)
    with training(launcher, script) as steps:
        steps.wait_for(warm_up)
        return steps.rate(seconds)


def times_to_a_new_step(launcher: list[str], every: int, kills: int) -> list[float]:
    """From a kill at a random moment to the first step that no worker had taken before."""
    chance, found = random.Random(0), []
    with training(launcher, LARGE, every) as steps:
        steps.wait_for(SAVE_EVERY + 1)
        for _ in range(kills):
            step_time = statistics.median(x.seconds for x in of_rank_0(steps, time.monotonic()))
            time.sleep(chance.uniform(0, SAVE_EVERY) * step_time)
            steps.refresh()
            killed = time.monotonic()
            old = {pid for _, pid, _ in steps.seen}
            os.kill(steps.seen[-1][1], signal.SIGKILL)
            steps.first_by_new_workers(WORKERS)
            # A survivor may have finished one more.
            reached = max(
                n for n, seen in zip(steps.numbers, steps.seen, strict=True) if seen[1] in old
            )
            found.append(steps.wait_for(reached + 1) - killed)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print("| Steps a second | Without | With snapshots | Ratio |\n| --- | --- | --- | --- |")
    for title, script in {**SCRIPTS, "`Checkpoint`, 1.1 GiB": LARGE}.items():
        rates: dict[bool, list[float]] = {False: [], True: []}
        for round in range(rounds):
            for is_on in (round % 2 == 0, round % 2 == 1):
                rates[is_on].append(rate(WITH if is_on else WITHOUT, script))
        ratios = [on / off for off, on in zip(rates[False], rates[True], strict=True)]
        figures = (spread(rates[False], ""), spread(rates[True], ""), spread(ratios, "x"))
        print(f"| {title} | {' | '.join(figures)} |", flush=True)
    print("\n| With 1.1 GiB of state | From a kill to the next new step |\n| --- | --- |")
    ours = times_to_a_new_step(WITH, 0, rounds)
    print(f"| Paceline | {spread(ours, ' s')} |", flush=True)
    theirs = times_to_a_new_step(TORCHRUN, SAVE_EVERY, rounds)
    print(f"| torchrun, with `torch.save` every {SAVE_EVERY} steps | {spread(theirs, ' s')} |")


if __name__ == "__main__":
    main()
