"""Reports how the script ended the moment it does, before any exit handler can hang."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import stat
import sys
import traceback
from types import TracebackType
from typing import NamedTuple

from ..decisions.blame import lost_a_peer
from ..formats.reports import Clue, FailureKind, FailureReport
from ..formats.worker_messages import ModuleMissing, ScriptEnded, TracebackPrinted
from ..imports.module_origin import OURS
from ..libraries.torch import hooks as torch_hooks
from ..libraries.torch import loaders
from ..logs.masking import SecretMask
from ..system.channel import Channel
from . import caught, stale_files
from .spawned import HINT, SpawnedProcesses
from .stale_files import EarlierAttempts

_MACHINERY = ("<frozen importlib.", "<frozen runpy>")
_WRONG_PATHS = (
    *(FileNotFoundError, FileExistsError, PermissionError),
    *(IsADirectoryError, NotADirectoryError),
)
_MESSAGE_LIMIT = 2000
_TRACEBACK_LIMIT = 30_000

secrets: list[str] = []
"""Their names. The agent could not find a value that had been cut in two here."""


class Description(NamedTuple):
    message: str
    traceback: str
    origin: str
    """The message of the exception that began it."""
    clue: Clue = Clue.NONE


def describe(error: BaseException, limit: int = _TRACEBACK_LIMIT) -> Description:
    _trim(error)
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    return Description(
        _shorten(_summary(error), _MESSAGE_LIMIT),
        _shorten(text, limit),
        _shorten(_summary(origin(error)), _MESSAGE_LIMIT),
    )


def describe_while_it_runs(error: BaseException) -> Description:
    """From another thread, which must leave the traceback as it is."""
    parts = traceback.format_exception(type(error), error, error.__traceback__)
    text = "".join(part for part in parts if not part.startswith(f'  File "{OURS}'))
    return Description(
        _shorten(_summary(error), _MESSAGE_LIMIT),
        _shorten(text, _TRACEBACK_LIMIT),
        _shorten(_summary(origin(error)), _MESSAGE_LIMIT),
    )


def done(channel: Channel) -> None:
    _send(channel, FailureReport(FailureKind.DONE, exit_code=0), began_with="")


def is_failure(error: BaseException | None) -> bool:
    return error.code not in (0, None) if isinstance(error, SystemExit) else error is not None


def is_a_lost_peer(error: BaseException) -> bool:
    return lost_a_peer(_summary(origin(error))[:_MESSAGE_LIMIT])


def exited(
    channel: Channel, request: SystemExit, spawned: SpawnedProcesses, earlier: EarlierAttempts
) -> None:
    code = request.code
    if isinstance(code, int) or code is None:
        status = (code or 0) & 0xFF
        message = f"exited with {status}"
    else:
        status, message = 1, _text(code)
    if status == 0:
        done(channel)
        return
    error = caught.behind(request)
    _trim(request)
    if error is not None:
        cause = _cause(error, spawned, earlier)
        text = f"{cause.traceback}It was caught, and the script called sys.exit({_text(code)}).\n"
        report = FailureReport(
            FailureKind.EXCEPTION, message=cause.message, traceback=text, exit_code=status
        )
        _send(channel, report._replace(clue=cause.clue), cause.origin)
        return
    frames = "".join(traceback.format_tb(request.__traceback__))
    stack = f"Stack (most recent call last):\n{frames}" if frames else ""
    began_with = _summary(origin(request)) if request.__context__ else ""
    report = FailureReport(FailureKind.EXIT, message=message, traceback=stack, exit_code=status)
    _send(channel, report._replace(quoted=not isinstance(code, int)), began_with)


def raised(
    channel: Channel | None,
    error: BaseException,
    spawned: SpawnedProcesses,
    earlier: EarlierAttempts,
) -> int:
    """Report the exception, show it as the interpreter would, and return the exit status."""
    _trim(error)
    status = 130 if isinstance(error, KeyboardInterrupt) else 1
    details = (type(error), error, error.__traceback__)
    sys.last_type, sys.last_value, sys.last_traceback = details
    if channel:
        cause = _cause(error, spawned, earlier)
        if isinstance(error, ModuleNotFoundError):
            channel.send(ModuleMissing(_text(error.name)))
        report = FailureReport(
            FailureKind.EXCEPTION, message=cause.message, traceback=cause.traceback
        )
        _send(channel, report._replace(exit_code=status, clue=cause.clue), cause.origin)
    hook = sys.excepthook
    plain = hook is sys.__excepthook__ or getattr(hook, "__module__", "").startswith("torch.")
    stderr = sys.stderr
    if channel and plain:
        # The agent stores this text, and shows one summary in place of every rank's traceback.
        sys.stderr = printed = io.StringIO()
    try:
        hook(*details)
    except Exception:
        sys.__excepthook__(*details)
    finally:
        if channel and plain:
            sys.stderr = stderr
            channel.send(TracebackPrinted(_shorten(printed.getvalue(), _TRACEBACK_LIMIT)))
    return status


def flush_open_files() -> None:
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for file in [found for found in gc.get_objects() if type(found) in kinds]:
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # a pipe could block
                file.flush()


def _cause(
    error: BaseException, spawned: SpawnedProcesses, earlier: EarlierAttempts
) -> Description:
    """`mp.spawn`'s exception only passes on a child's."""
    child = spawned.cause_of(error)
    if child is None:
        found = describe(error)._replace(clue=_clue(origin(error)))
        if loader := loaders.explain(error, _summary(error)):
            clue = Clue.LOADER_KILLED if loader.was_killed else Clue.NONE
            found = found._replace(message=loader.message, origin=loader.message, clue=clue)
        hint = stale_files.hint(error, found.message, earlier)
        return found._replace(message=_with_hint(found.message, hint))
    message = _with_hint(child.message, HINT if spawned.needs_hint else "")
    text = f"{child.traceback}That was in process {child.process} of the script's mp.spawn.\n"
    return Description(message, text, child.origin)


def _clue(error: BaseException) -> Clue:
    if isinstance(error, ImportError):
        return Clue.IMPORT
    is_a_wrong_path = isinstance(error, _WRONG_PATHS)
    return Clue.OUTAGE if isinstance(error, OSError) and not is_a_wrong_path else Clue.NONE


def _with_hint(message: str, hint: str) -> str:
    headline, newline, rest = message.partition("\n")
    return f"{headline} ({hint}){newline}{rest}" if hint else message


def _send(channel: Channel, report: FailureReport, began_with: str) -> None:
    """`began_with`: the message of the exception that began it."""
    began_with = _shorten(began_with, _MESSAGE_LIMIT)
    report = report._replace(
        message=_shorten(report.message, _MESSAGE_LIMIT),
        traceback=_shorten(report.traceback, _TRACEBACK_LIMIT),
        consequence=lost_a_peer(began_with),
    )
    channel.send(ScriptEnded(report, began_with))
    if report.consequence:
        torch_hooks.leave_operators_registered()
    elif report.exit_code:
        # A culprit is killed if it takes long to exit, as a large framework does on a busy machine.
        flush_open_files()


def _shorten(text: str, limit: int) -> str:
    text = SecretMask(os.environ.get(name, "") for name in secrets).text(text)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [{len(text) - limit} characters left out] {text[-limit // 2 :]}"


def _text(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return "<str() failed>"


def _summary(error: BaseException) -> str:
    text = _text(error)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) is not None:
        if any(earlier is seen for seen in chain):
            break
        chain.append(earlier)
    return chain


def origin(error: BaseException) -> BaseException:
    """The exception that began it: a wrapped connection error is still a connection error."""
    return _chain(error)[-1]


def _trim(error: BaseException) -> None:
    """Leave only the frames of the script and its libraries."""
    for link in _chain(error):
        kept: list[TracebackType] = []
        entry = link.__traceback__
        while entry:
            if not entry.tb_frame.f_code.co_filename.startswith((OURS, *_MACHINERY)):
                kept.append(entry)
            entry = entry.tb_next
        following = None
        for entry in reversed(kept):
            entry.tb_next, following = following, entry
        link.__traceback__ = following
