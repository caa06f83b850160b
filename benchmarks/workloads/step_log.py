"""For the workloads of frameworks.py: runs until stopped, and raises on SIGUSR1."""

import os
import signal
import time


def repeat(step):
    asked = []
    signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))
    with open(os.environ["STEP_LOG"], "a", buffering=1) as log:
        while not asked:
            rank = step()
            log.write(f"{rank} {os.getpid()} {time.monotonic()}\n")
    raise ValueError("asked to fail")
