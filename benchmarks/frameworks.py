"""Start and restart under each framework, beside horovodrun and mpirun. Prints Markdown."""

import argparse
import os
import shlex
import signal
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from harness import BIN, WORKLOADS, Steps, launched, spread

WORKERS = 2
FAULTS = {"A rank is killed": signal.SIGKILL, "A rank raises": signal.SIGUSR1}
START = "Command to first step"
_RANKS = ["-np", str(WORKERS), sys.executable]
PEERS = {
    "horovod": [str(BIN / "horovodrun"), "--gloo", *_RANKS],
    # Without -m mpi4py, a rank that raises hangs the job for good.
    "mpi": ["mpirun", "--allow-run-as-root", "--oversubscribe", *_RANKS, "-m", "mpi4py"],
    "jax": None,
    "tensorflow": None,
}


def measure(command: list[str], folder: Path) -> dict[str, float]:
    steps = Steps(folder / "steps")
    env = {"STEP_LOG": str(steps.path), "PACELINE_HOME": str(folder), "OMP_NUM_THREADS": "1"}
    began = time.monotonic()
    with launched(command, env, folder / "output"):
        first, pids = steps.first_by_new_workers(WORKERS)
        found = {START: first - began}
        for fault, number in FAULTS.items():
            time.sleep(3)
            began = time.monotonic()
            os.kill(pids[1], number)
            first, pids = steps.first_by_new_workers(WORKERS)
            found[fault] = first - began
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frameworks", nargs="*", default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"| | Launcher | {' | '.join([START, *FAULTS])} |\n{'| --- ' * 5}|")
    for framework in arguments.frameworks:
        script = str(WORKLOADS / f"{framework}_steps.py")
        ours = [str(BIN / "paceline"), "run", f"--procs={WORKERS}", "--max-restarts=2", script]
        commands = {"Paceline": ours}
        if peer := PEERS[framework]:  # it cannot restart, so a loop starts it again at once
            again = f"while :; do {shlex.join([*peer, script])}; done"
            commands[Path(peer[0]).name] = ["sh", "-c", again]
        results: dict[str, list[dict[str, float]]] = defaultdict(list)
        for _ in range(arguments.rounds):
            for name, command in commands.items():
                with tempfile.TemporaryDirectory() as folder:
                    results[name].append(measure(command, Path(folder)))
        for name, rounds in results.items():
            cells = (spread([found[key] for found in rounds], " s") for key in rounds[0])
            print(f"| {framework} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
