"""A frozen agent is the cause of what follows, and can still be stopped."""

import signal
import time

import psutil
import pytest

from support.sandbox import wait_for

UNTIL_THE_NEXT = """
    import helpers
    helpers.mark(f"up-{helpers.attempt}-{helpers.rank}")
    helpers.until("go")
"""


def agent_of(box, node):
    (lock,) = box.home.glob(f"runs/*/node-{node}.lock")
    return psutil.Process(int(lock.read_text().split()[1])).children()[0]


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [0, 1])
def test_the_frozen_node_is_the_one_cause(box, frozen):
    box.script(UNTIL_THE_NEXT)
    launcher = box.start("--nodes", 2, "--node-timeout", 2, "train.py")
    box.marked("up-0-0"), box.marked("up-0-1")
    agent = agent_of(box, frozen)
    agent.suspend()
    launcher.wait_for("was silent for 2s")
    agent.resume()
    box.marked("up-1-1")
    box.mark("go")
    launcher.finish()
    assert [x["node"] for x in box.json("report")["failures"]] == [frozen]


@pytest.mark.parametrize("flags", [(), ("--now",)])
def test_a_stop_reaches_a_stopped_agent(box, flags):
    box.script(UNTIL_THE_NEXT)
    launcher = box.start("train.py")
    box.marked("up-0-0")
    agent = agent_of(box, 0)
    agent.parent().suspend()
    agent.suspend()
    assert box.paceline("stop", *flags, launcher.run_id, timeout=40).out.endswith(" stopped\n")
    launcher.finish(143)


@pytest.mark.slow
def test_an_agent_that_slept_through_the_grace_still_kills(box):
    box.script("""
        import helpers, signal
        signal.signal(signal.SIGTERM, lambda *_: helpers.mark("asked"))
        helpers.mark("up")
        helpers.forever()
    """)
    launcher = box.start("--grace", 3, "train.py")
    box.marked("up")
    agent = agent_of(box, 0)
    launcher.process.send_signal(signal.SIGINT)
    box.marked("asked")
    agent.suspend()
    stuck_in_the_kernel_by = time.monotonic() + 34
    wait_for(lambda: time.monotonic() > stuck_in_the_kernel_by, pause=1)
    agent.resume()
    assert "outlived SIGKILL" not in launcher.finish(130).err
