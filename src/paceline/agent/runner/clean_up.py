"""Sees an exception that has not ended the script yet, since its clean-up is blocked."""

from __future__ import annotations

import linecache
import sys
from typing import Any

from . import caught


def being_handled(thread: int) -> BaseException | None:
    """Python 3.9 cannot show another thread's exception."""
    of_all_threads: Any = getattr(sys, "_current_exceptions", dict)
    found = of_all_threads().get(thread)
    error = found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12
    if not isinstance(error, Exception) or error.__traceback__ is None or caught.survived(error):
        return None
    return error


def may_recover(error: BaseException) -> bool:
    """Whether it is in an `except` block that neither raises nor exits."""
    assert error.__traceback__  # whose first frame is the one that is handling it
    frame = error.__traceback__.tb_frame
    source = "".join(linecache.getlines(frame.f_code.co_filename))
    return _is_caught(source, error.__traceback__.tb_lineno, frame.f_lineno or 0)


def _is_caught(source: str, raised_at: int, now_at: int) -> bool:
    """Otherwise it passes through a `finally` block, or through the exit of a `with`."""
    import ast

    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return True

    def passes_it_on(node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            return getattr(node.func, "attr", getattr(node.func, "id", "")) in ("exit", "_exit")
        return isinstance(node, ast.Raise)

    for node in ast.walk(tree):
        if isinstance(node, ast.ExceptHandler):
            lines = range(node.lineno, (node.end_lineno or 0) + 1)
            if now_at in lines and raised_at not in lines:
                return not passes_it_on(getattr(node.body[-1], "value", node.body[-1]))
    return not source
