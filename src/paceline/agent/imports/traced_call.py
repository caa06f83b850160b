"""A stand-in for a native function, which a library cannot tell from the real one."""

from __future__ import annotations

import operator
from typing import Any, Callable


class TracedCall:
    """An object, not a function, so that it does not bind where a class keeps it."""

    def __init__(self, real: Any, replacement: Callable[..., Any]) -> None:
        self.real = real
        self.call = replacement

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.real  # for `os.stat in os.supports_fd`

    def __hash__(self) -> int:
        return hash(self.real)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.real,), 0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("real"), name)
