"""A first launch beside torchrun, for scripts laid out as people write them. Prints Markdown."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from harness import BIN, FRESH_STORE, WORKLOADS, Steps, launched, spread

WORKERS = 4
LAYOUTS = ["clock", "settings", "own_modules"]


def time_to_first_step(launcher: list[str], script: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        steps = Steps(Path(folder, "steps"))
        env = {**FRESH_STORE, "PACELINE_HOME": folder, "STEP_LOG": str(steps.path)}
        command = [*launcher, "--nproc-per-node", str(WORKERS), str(script)]
        began = time.monotonic()
        with launched(command, env, Path(folder, "output")):
            return steps.first_by_new_workers(WORKERS)[0] - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=LAYOUTS)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print("| Command to first step | torchrun | Paceline | Ratio |\n| --- | --- | --- | --- |")
    for layout in arguments.layouts:
        script = WORKLOADS / "layouts" / f"{layout}.py"
        theirs, ours = [], []
        for _ in range(arguments.rounds):
            theirs.append(time_to_first_step([str(BIN / "torchrun")], script))
            ours.append(time_to_first_step([str(BIN / "paceline"), "torchrun"], script))
        ratio = statistics.median(ours) / statistics.median(theirs)
        cells = [script.name, spread(theirs, " s"), spread(ours, " s"), f"{ratio:.2f}x"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
