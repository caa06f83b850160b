"""Starts a launcher on a workload, and reads the steps that its workers log."""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
WORKLOADS = Path(__file__).parent / "workloads"
FRESH_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
"""Without it, torchrun's restarted workers may read the addresses of the dead ones, and fail."""

_PATIENCE = 180


class Steps:
    """The (rank, pid, time) of each step. All processes share one monotonic clock."""

    def __init__(self, path: Path) -> None:
        path.write_text("")
        self.path = path
        self.seen: list[tuple[int, int, float]] = []
        self.numbers: list[int] = []
        """Of the steps in `seen`, where the workload logs them."""
        self._offset = 0

    def refresh(self) -> None:
        with self.path.open("rb") as file:
            file.seek(self._offset)
            data = file.read()
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        for rank, pid, moment, *number in map(bytes.split, whole.splitlines()):
            self.numbers += map(int, number)
            self.seen.append((int(rank), int(pid), float(moment)))

    def wait_for(self, number: int) -> float:
        """Return when that step was first taken."""
        deadline = time.monotonic() + _PATIENCE
        while number not in self.numbers:
            if time.monotonic() > deadline:
                raise TimeoutError((self.path.parent / "output").read_text()[-3000:])
            time.sleep(0.05)
            self.refresh()
        return self.seen[self.numbers.index(number)][2]

    def first_by_new_workers(self, count: int) -> tuple[float, dict[int, int]]:
        """When `count` workers not seen so far had each made a step, and their pids by rank."""
        self.refresh()
        known, start = {pid for _, pid, _ in self.seen}, len(self.seen)
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            time.sleep(0.05)  # the times come from the log, so this costs no precision
            self.refresh()
            pids: dict[int, int] = {}
            for rank, pid, moment in self.seen[start:]:
                if pid not in known:
                    pids[rank] = pid
                    if len(pids) == count:
                        return moment, pids
        raise TimeoutError(f"no step in {_PATIENCE} s; see the output in {self.path.parent}")

    def rate(self, seconds: float) -> float:
        began = time.monotonic()
        time.sleep(seconds)
        self.refresh()
        times = [moment for rank, _, moment in self.seen if rank == 0 and moment >= began]
        return (len(times) - 1) / (times[-1] - times[0])


@contextlib.contextmanager
def launched(command: list[str], env: dict[str, str], output: Path) -> Iterator[psutil.Popen]:
    with output.open("ab") as file:
        process = psutil.Popen(
            command, env={**os.environ, **env}, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
    try:
        yield process
    finally:
        kill_tree(process)


def family(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def kill_tree(process: psutil.Popen) -> None:
    members = family(process)
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.send_signal(signal.SIGKILL)
    process.wait()
    psutil.wait_procs(members, timeout=5)


def memory(process: psutil.Process) -> float:
    """The proportional set size of a launcher and all below it, in MB."""
    total = 0
    for member in family(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += member.memory_full_info().pss
    return total / 1e6


def spread(values: list[float], unit: str, digits: int | None = None) -> str:
    """The median, with the lowest and the highest."""
    median = statistics.median(values)
    if digits is None:
        digits = 0 if median >= 100 else 1 if median >= 10 else 2 if median >= 1 else 3
    return f"{median:.{digits}f}{unit} ({min(values):.{digits}f}-{max(values):.{digits}f})"
