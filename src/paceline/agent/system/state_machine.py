"""Holds a state, and allows only the changes that a table lists."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from enum import Enum
from typing import Generic, TypeVar

State = TypeVar("State", bound=Enum)


class StateMachine(Generic[State]):
    def __init__(self, first: State, transitions: Mapping[State, Collection[State]]) -> None:
        self._state = first
        self._transitions = transitions

    def is_in(self, *states: State) -> bool:
        return self._state in states

    def go_to(self, state: State) -> None:
        if state not in self._transitions[self._state]:
            raise RuntimeError(f"{self._state} cannot be followed by {state}")
        self._state = state
