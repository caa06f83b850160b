"""What a live agent can be told: by a signal on its own machine, or by a line in a file."""

from __future__ import annotations

import signal
from enum import Enum


class Command(Enum):
    STOP = "stop", signal.SIGINT
    STOP_AT_ONCE = "stop now", signal.SIGQUIT
    LEAVE = "leave", signal.SIGALRM
    """The job is scaled down."""
    REVISE = "restart", signal.SIGWINCH
    """There is a new revision."""
    STACKS = "stacks", signal.SIGURG
    PASS_ON_USR1 = "SIGUSR1", signal.SIGUSR1
    PASS_ON_USR2 = "SIGUSR2", signal.SIGUSR2
    PREEMPT = "", signal.SIGTERM
    RELEASE = "", signal.SIGVTALRM
    """It is this node's turn in a measurement."""
    READER_LEFT = "", signal.SIGPROF
    """A stop, since the launcher's output pipe was closed."""
    RETIRING = "retiring", 0
    """The platform's next SIGTERM is no preemption."""
    TIME_IS_UP = "time is up", 0

    def __init__(self, line: str, number: int) -> None:
        self.line = line
        """Empty if it comes only as a signal."""
        self.signal = number
        """0 if it comes only as a line."""

    @property
    def is_a_stop(self) -> bool:
        return self in (Command.STOP, Command.STOP_AT_ONCE)


BY_LINE = {command.line: command for command in Command if command.line}
BY_SIGNAL = {command.signal: command for command in Command if command.signal}
PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
ENDING_SIGNALS = (Command.STOP.signal, Command.STOP_AT_ONCE.signal, Command.PREEMPT.signal)
