"""Trains on four workers, kills one half way, and shows training going on from that step."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

PACELINE = [sys.executable, "-m", "paceline"]
SCRIPT = os.path.relpath(Path(__file__).parent / "resuming" / "train.py")
VICTIM = 2


def say(text: str) -> None:
    print(f"\n>>> {text}\n", flush=True)


def main() -> int:
    arguments = ["run", "--procs", "4", "--max-restarts", "3", SCRIPT]
    say(f"paceline {' '.join(arguments)}")
    launcher = subprocess.Popen(
        [*PACELINE, *arguments],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},  # four workers fit on any machine's CPU
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    run, pid, killed_at = "", 0, 0.0
    for line in launcher.stdout or ():
        print(line, end="", flush=True)
        if line.startswith("paceline: run "):
            run = line.split()[2]
        elif " step 1 " in line:
            status = json.loads(subprocess.check_output([*PACELINE, "status", "--json", run]))
            pid = status["workers"][VICTIM]["pid"]
        elif " step 22 " in line and not killed_at:
            say(f"kill -9 {pid}   # rank {VICTIM}")
            os.kill(pid, signal.SIGKILL)
            killed_at = time.monotonic()
        elif "resumed at step" in line:
            say(f"resumed {time.monotonic() - killed_at:.2f} s after the kill, with no checkpoint")
    if launcher.wait():
        return launcher.returncode
    say("paceline why")
    return subprocess.run([*PACELINE, "why", run]).returncode


if __name__ == "__main__":
    sys.exit(main())
