"""The error for a wrong call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator


class UsageError(Exception):
    """The user's to fix. Its text says where, what, and what to do next."""

    def __init__(self, problem: str, where: str = "", remedy: str = "") -> None:
        """With no `remedy`, the problem's own text holds it. `doctor` shows the two apart."""
        self.problem = f"{where}: {problem}" if where else problem
        self.remedy = remedy
        super().__init__(f"{self.problem} {remedy}" if remedy else self.problem)


@contextlib.contextmanager
def given_at(where: str) -> Iterator[None]:
    """Around a reader of values, whose ValueError holds the remedy but not the place."""
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error), where) from None


def missing_extra(name: str) -> UsageError:
    install = f"pip install '.[{name}]'"
    return UsageError(
        f"the {name} extra is not installed.", remedy=f"In Paceline's folder, run: {install}"
    )


def not_utf8(path: object, line: int) -> UsageError:
    return UsageError("this is not UTF-8 text.", f"{path}:{line}", remedy="Save it as UTF-8.")


def quote(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def suggest(word: str, known: Iterable[str], noun: str) -> str:
    """`Did you mean ...?`, or else the list of what is valid."""
    import difflib

    choices = sorted(known)
    by_letters = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word[:100].lower(), by_letters, n=1):
        return f"Did you mean {by_letters[nearest[0]]!r}?"
    return f"The {noun} are: {', '.join(choices)}."
