"""What a node does before it offers to run workers."""

from __future__ import annotations

from typing import Callable

from ..context import AgentContext
from ..formats import events
from ..formats.protocol import NodeBroken
from ..system import digests
from ..system.loop import Timer
from ..warm.manager import WarmStartManager
from . import node_commands

_LOOK_FOR_CODE = 0.05


class Preparation:
    """Takes the newest code, runs `--setup` and `--health-check`, and builds the first template."""

    def __init__(
        self,
        context: AgentContext,
        warm_start: WarmStartManager,
        is_wanted: Callable[[], bool],
        on_broken: Callable[[NodeBroken], None],
        on_done: Callable[[], None],
    ) -> None:
        """`is_wanted` is asked after each step, since the node may have ended meanwhile."""
        self.wanted_revision = 0
        self._context = context
        self._warm_start = warm_start
        self._is_wanted = is_wanted
        self._on_broken = on_broken
        self._on_done = on_done
        self._is_set_up = False
        self._revision_timer, self._warm_up_timer = Timer(), Timer()

    @property
    def is_behind(self) -> bool:
        return self.wanted_revision > self._context.script.revision

    def want(self, revision: int) -> None:
        self.wanted_revision = max(self.wanted_revision, revision)

    def begin(self) -> None:
        if not (self._is_wanted() and self.takes_the_newest_code(self.begin)):
            return
        if self._is_set_up:
            self._after_the_setup(None)
        else:
            node_commands.set_up(self._context, self._after_the_setup)

    def takes_the_newest_code(self, try_again: Callable[[], None]) -> bool:
        """If it has come. It travels apart from the word that there is some."""
        self._revision_timer.cancel()
        found = self._context.script.find(self.wanted_revision)
        if found is None:
            self._revision_timer = self._context.loop.after(_LOOK_FOR_CODE, try_again)
            return False
        try:
            warnings = self._context.script.take(found)
        except OSError as error:
            message = f"cannot update {error.filename}: {error.strerror}"
            self._on_broken(NodeBroken(message, has_workers=False))
            return False
        for text in warnings:
            key = digests.of_value([found.number, text])
            note = events.Note(key=key, level="warning", text=text, revision=found.number)
            self._context.log.event(note)
        self.wanted_revision = found.number
        self._warm_start.revise()
        return True

    def _goes_on(self, broken: NodeBroken | None) -> bool:
        if not self._is_wanted():
            return False
        if broken:
            self._on_broken(broken)
        return broken is None

    def _after_the_setup(self, broken: NodeBroken | None) -> None:
        if self._goes_on(broken):
            self._is_set_up = True
            node_commands.check_health(self._context, self._after_the_check)

    def _after_the_check(self, broken: NodeBroken | None) -> None:
        if not self._goes_on(broken):
            return
        if limit := self._context.config.start_timeout:
            late = f"the script's imports did not end within --start-timeout ({limit:g}s)"
            self._warm_up_timer = self._context.loop.after(limit, lambda: self._after_imports(late))
        self._warm_start.prepare(self._after_imports)

    def _after_imports(self, problem: str = "") -> None:
        self._warm_up_timer.cancel()
        if self._goes_on(NodeBroken(problem, has_workers=False) if problem else None):
            self._on_done()
