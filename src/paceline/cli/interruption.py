"""For the commands that start runs of their own, and must stop them before they go."""

from __future__ import annotations

import signal


def end_as_on_ctrl_c() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, signal.default_int_handler)
