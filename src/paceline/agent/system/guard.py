"""A parent above the agent. Whichever of the two is killed, the other ends every descendant."""

from __future__ import annotations

import os
import signal
from collections.abc import Collection

from ..formats.commands import ENDING_SIGNALS, Command
from . import processes

_TIME_TO_OBEY = 45.0  # longer than the agent waits for a worker that is stuck in the kernel


def split(forwarded: Collection[int]) -> int:
    """Fork. Only the agent returns, with a pipe that closes when the guard dies.

    The `forwarded` signals are left blocked, for the agent to unblock once it has handlers.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, forwarded)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, no exit status could be read
    processes.adopt_orphans()
    read_end, write_end = os.pipe()
    agent = os.fork()
    if not agent:
        os.close(write_end)
        return read_end

    def forward(number: int, _: object) -> None:
        processes.send(agent, number)
        if number in ENDING_SIGNALS:
            processes.send(agent, signal.SIGCONT)  # someone may have stopped it
        if number == Command.STOP_AT_ONCE.signal and not signal.getitimer(signal.ITIMER_REAL)[0]:
            signal.signal(signal.SIGALRM, lambda *_: processes.send(agent, signal.SIGKILL))
            signal.setitimer(signal.ITIMER_REAL, _TIME_TO_OBEY)

    for number in forwarded:
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, forwarded)
    code = os.waitstatus_to_exitcode(os.waitpid(agent, 0)[1])
    signal.pthread_sigmask(signal.SIG_BLOCK, forwarded)
    processes.kill_descendants()
    os._exit(code if code >= 0 else 128 - code)
