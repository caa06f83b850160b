"""The agent's memory and the readers' times on large runs, under a memory cap. Prints Markdown."""

import contextlib
import os
import random
import resource
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil

from harness import BIN, WORKLOADS, spread
from paceline.agent.formats import events
from paceline.agent.formats.reports import PaceReading
from paceline.agent.logs.masking import SecretMask
from paceline.agent.logs.writer import Log
from paceline.agent.system.loop import EventLoop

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


def write_days(home: Path, days: int) -> None:
    """A run of 8 ranks and 20 metrics, through the agent's own writer, on a made-up clock."""
    start(home, "run", "--no-python", "true").wait()
    (folder,) = (home / "runs").iterdir()
    for suffix in ("log", "events", "ending"):
        (folder / f"node-0.{suffix}").unlink()
    began = time.time()
    clock = [began]
    with mock.patch("time.time", lambda: clock[0]):
        log = Log(EventLoop(), str(folder / "node-0"), None, SecretMask([]))
        log.event(events.NodeStarted(name="host", hardware="8 GPUs", recaps=True))
        log.event(events.AttemptBegan(attempt=0, restarts=0, max_restarts=0, nodes=1, world_size=8))
        for tick in range(1, days * 8640):
            clock[0] = began + 10 * tick
            pace = PaceReading(10 * tick, began, clock[0], 1, [])
            memory = {str(rank): 9000 for rank in range(8)}
            log.event(events.ProgressSample(attempt=0, node=0, pace=pace, memory=memory))
            values = {f"metric_{number}": random.random() for number in range(20)}
            log.event(events.MetricValues(values=values, step=10 * tick))
        log.close(events.JobEnded(state="succeeded", exit_code=0, reason=""))


def read_with_no_summary(home: Path, *arguments: object) -> tuple[float, float]:
    """Seconds, and the peak memory in MB. A live run has no summary either."""
    for path in home.glob("runs/*/summary.json"):
        path.unlink()
    began = time.monotonic()
    _, status, usage = os.wait4(start(home, *arguments).pid, 0)
    if status:
        raise RuntimeError(f"paceline {arguments[0]} failed")
    return time.monotonic() - began, usage.ru_maxrss * 1024 / 1e6


def long_runs() -> None:
    print("| | One day | Ten days | Ratio of the times |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        homes = [Path(folder, "one"), Path(folder, "ten")]
        write_days(homes[0], 1)
        write_days(homes[1], 10)
        for command in (["status"], ["why"], ["wait"], ["ls"], ["report", "--output=-"]):
            rounds = [[read_with_no_summary(home, *command) for home in homes] for _ in range(3)]
            cells, medians = [f"`{' '.join(command)}`"], []
            for found in zip(*rounds, strict=True):
                seconds, memory = zip(*found, strict=True)
                medians.append(statistics.median(seconds))
                cells.append(f"{spread(list(seconds), ' s')}, {max(memory):.0f} MB")
            print(f"| {' | '.join(cells)} | {medians[1] / medians[0]:.1f}x |")


def large_runs() -> None:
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
    long_runs()
    print()
    large_runs()
