"""What `--save-every` costs a training of 1.4 GiB, and what a dead machine would. In Markdown."""

import argparse
import contextlib
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from harness import BIN, WORKLOADS, launched, spread


class Look(NamedTuple):
    time: float
    is_writing: bool
    saved_step: int


def look_at(folder: Path) -> Look:
    names = [path.name for path in folder.glob("out/checkpoints/snapshots/*")]
    whole = [int(name.split("-")[2]) for name in names if name.endswith(".snapshot")]
    is_writing = any(name.endswith(".partial") for name in names)
    return Look(time.monotonic(), is_writing, max(whole, default=0))


def watch(period: float, writes: int) -> tuple[list[Look], dict[int, tuple[float, float]]]:
    """The worker has one thread, so that a core is spare."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name, contextlib.chdir(name):
        folder = Path(name)
        env = {"STEP_LOG": "steps", "PACELINE_HOME": name, "OMP_NUM_THREADS": "1"}
        line = [str(BIN / "paceline"), "run", f"--save-every={period}", "--output-dir=out"]
        looks = [look_at(folder)]
        with launched([*line, str(WORKLOADS / "saved_state.py")], env, folder / "output"):
            while len({look.saved_step for look in looks}) <= writes:
                time.sleep(0.05)
                looks.append(look_at(folder))
        rows = map(str.split, (folder / "steps").read_text().splitlines())
        return looks, {int(step): (float(began), float(ended)) for step, began, ended in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save-every", type=float, default=40)
    parser.add_argument("--writes", type=int, default=5)
    options = parser.parse_args()
    looks, steps = watch(options.save_every, options.writes)
    writing = [look.time for look in looks if look.is_writing]
    copied = {look.saved_step for look in looks}
    warm_up = sorted(copied)[2]  # till then, the spare core prepares the snapshots' memory
    during, others = [], []
    for step, (began, ended) in steps.items():
        if step > warm_up and step not in copied:
            is_during = any(began <= moment <= ended for moment in writing)
            (during if is_during else others).append(ended - began)
    usual = statistics.median(others)
    print("| Steps | Number | Time, against the median of those with no write |")
    print("| --- | --- | --- |")
    for title, times in (("During a write", during), ("With no write", others)):
        print(f"| {title} | {len(times)} | {spread([x / usual for x in times], 'x')} |")
    unsaved = [x.time - (steps[x.saved_step][1] if x.saved_step else steps[1][0]) for x in looks]
    print(f"\nA step took {usual:.2f} s. At most {max(unsaved):.1f} s of them were not on disk.")


if __name__ == "__main__":
    main()
