"""Puts a function of ours around a library's."""

from __future__ import annotations

import functools
from typing import Any, Callable


def wrap(owner: object, wrapper: Callable[..., Any], name: str = "") -> None:
    """Put `wrapper` around the function of its name. It gets that function first."""
    name = name or wrapper.__name__
    if real := getattr(owner, name, None):

        @functools.wraps(real)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(real, *args, **kwargs)

        setattr(owner, name, wrapped)
