"""A large worker's death is noticed before its memory is free, and no restart comes before that."""

import os
import signal
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from paceline.agent.workers.death_watch import DeathWatch
from support.sandbox import wait_for


class Child(subprocess.Popen):
    alive = True


def test_only_a_fatal_signal_counts_as_a_death():
    """A child that nobody reaps stands for one that takes long to die."""
    commands = ["kill -9 $$", "exit 9", "kill -STOP $$"]
    children = [Child(["sh", "-c", command]) for command in commands]
    states = [psutil.STATUS_ZOMBIE, psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED]
    wait_for(lambda: [psutil.Process(x.pid).status() for x in children] == states)
    due, deaths = [], []
    loop = SimpleNamespace(after=lambda _, look: due.append(look))
    DeathWatch(loop, children, lambda *death: deaths.append(death))
    due.pop()()
    os.kill(children[2].pid, signal.SIGKILL)
    assert [child.wait() for child in children] == [-9, 9, -9]
    assert deaths == [(children[0], -9)] and due


@pytest.mark.slow
def test_a_large_worker_is_named_and_is_gone_before_the_next_attempt(box):
    box.script("""
        import helpers, os, time
        if helpers.attempt:
            assert not os.path.exists(f"/proc/{open('large').read()}")
        elif helpers.rank == 0:
            helpers.forever()
        else:
            memory = b"x" * (1100 << 20)
            helpers.mark("large")
            time.sleep(1.1)  # so that its size has been seen
            os.kill(os.getpid(), 9)
    """)
    box.run("--procs", 2, "--max-restarts", 1, "train.py")
    cause = box.json("why")
    assert (cause["rank"], cause["message"], cause["attempt"]) == (1, "SIGKILL", 0)
