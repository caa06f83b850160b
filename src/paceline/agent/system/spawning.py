"""Starts a program in a session of its own.

`os.posix_spawn` cannot do that in a Python that was built for an old libc, as conda's is.
`subprocess` cannot give a descriptor another number, and is slow to import.
"""

from __future__ import annotations

import errno
import fcntl
import os
import signal
import warnings
from collections.abc import Mapping, Sequence
from typing import NoReturn

from ..formats.commands import BY_SIGNAL


def spawn(command: Sequence[str], env: Mapping[str, str], fds: Sequence[int]) -> int:
    """`fds` become its descriptors 0, 1, 2... Return its pid, or raise OSError."""
    errors, reporter = os.pipe()
    # Until its exec the child has our handlers, which would wake our loop.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about threads, whose locks the child never takes
            pid = os.fork()
        if not pid:
            _become(command, env, fds, reporter)
    except OSError:
        os.close(errors)
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(reporter)
    with open(errors, "rb") as reports:
        number = int(reports.read() or 0)  # the pipe closes with the exec
    if number:
        os.waitpid(pid, 0)
        raise OSError(number, os.strerror(number), command[0])
    return pid


def _become(
    command: Sequence[str], env: Mapping[str, str], fds: Sequence[int], reporter: int
) -> NoReturn:
    try:
        # Copies above the targets, so that no dup2 overwrites the source of a later one.
        reporter = fcntl.fcntl(reporter, fcntl.F_DUPFD_CLOEXEC, len(fds))
        copies = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, len(fds)) for fd in fds]
        for target, copy in enumerate(copies):
            os.dup2(copy, target)
        os.setsid()
        for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD, *BY_SIGNAL):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.execvpe(command[0], list(command), env)
    except BaseException as error:
        os.write(reporter, b"%d" % (getattr(error, "errno", None) or errno.EINVAL))
    finally:
        os._exit(127)
