"""The agent's event loop."""

from paceline.agent.system.loop import EventLoop


def test_a_stop_that_comes_before_the_loop_runs_is_kept():
    """An agent that starts late finds `stop` among its commands, and would otherwise never end."""
    loop, calls = EventLoop(), []
    loop.after(0, lambda: calls.append(loop.stop()))
    loop.stop()
    loop.run()
    assert calls == []
