"""Puts a function of ours around a library's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Callable


def wrap(owner: object, wrapper: Callable[..., Any], name: str = "") -> None:
    """Put `wrapper` around the function of its name. It gets that function first."""
    name = name or wrapper.__name__
    if real := getattr(owner, name, None):

        @functools.wraps(real)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(real, *args, **kwargs)

        setattr(owner, name, wrapped)


@contextlib.contextmanager
def replaced(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """For a while, one object's method goes through `wrapper`, which gets the real one first."""
    if not hasattr(owner, name):
        yield
        return
    earlier = vars(owner).get(name)
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))
    try:
        yield
    finally:
        if earlier is None:
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)
