"""The agent's memory and the readers' times on large runs, under a memory cap. Prints Markdown."""

import contextlib
import os
import resource
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from harness import BIN, WORKLOADS, spread

CAP = 256 << 20
MEGABYTES, LINE, ATTEMPTS, RUNS, ROUNDS = 1000, 100, 1000, 10_000, 5


def start(home: Path, *arguments: object) -> psutil.Popen:
    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))

    return psutil.Popen(
        [BIN / "paceline", *map(str, arguments)],
        env={**os.environ, "PACELINE_HOME": str(home)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=cap,
    )


def flood(home: Path, share: float) -> tuple[float, float]:
    """Make the run, and return the peak memory in MB of guard and agent, and of the launcher."""
    sizes = [int(share * size) for size in (MEGABYTES, LINE, ATTEMPTS)]
    launcher = start(home, "run", f"--max-restarts={ATTEMPTS}", WORKLOADS / "flood.py", *sizes)
    peaks: dict[int, float] = {}
    while launcher.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            guard = launcher.children()[0]
            for process in (launcher, guard, guard.children()[0]):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peaks[process.pid] = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
        time.sleep(0.1)
    if launcher.returncode:
        raise RuntimeError(f"the run ended with {launcher.returncode}")
    own = peaks.pop(launcher.pid)
    return sum(peaks.values()), own


def multiply(home: Path, count: int) -> None:
    """Copies of a small run that nothing has listed yet."""
    start(home, "run", "--no-python", "true").wait()
    (first,) = (home / "runs").iterdir()
    for number in range(count - 2):
        shutil.copytree(first, first.with_name(f"{number:08x}"))


def timed(home: Path, *arguments: object) -> float:
    began = time.monotonic()
    if start(home, *arguments).wait():
        raise RuntimeError(f"paceline {arguments[0]} failed")
    return time.monotonic() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        homes, peaks = {0.1: Path(folder, "tenth"), 1: Path(folder, "whole")}, []
        for share, home in homes.items():
            multiply(home, int(RUNS * share))
            peaks.append(flood(home, share))
        print("| | A tenth | Full size | Ratio |\n| --- | --- | --- | --- |")
        for name, (small, large) in zip(
            ("Guard and agent", "`run` itself"), zip(*peaks, strict=True), strict=True
        ):
            print(
                f"| {name}, peak memory | {small:.0f} MB | {large:.0f} MB | {large / small:.1f}x |"
            )
        for command in (["ls"], ["ls", "--json"], ["why"], ["report", "--output=-"]):
            rounds = [[timed(home, *command) for home in homes.values()] for _ in range(ROUNDS)]
            small, large = map(list, zip(*rounds, strict=True))
            ratio = statistics.median(large) / statistics.median(small)
            cells = [f"`{' '.join(command)}`", spread(small, " s"), spread(large, " s")]
            print(f"| {' | '.join(cells)} | {ratio:.1f}x |")


if __name__ == "__main__":
    main()
