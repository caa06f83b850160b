"""Follows a worker's imports: the agent learns from them, and each preloaded one is checked."""

from __future__ import annotations

import sys
import time
from _thread import get_ident
from collections.abc import Sequence
from importlib.machinery import PathFinder
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from ..formats.worker_messages import (
    Imported,
    Importing,
    ImportNews,
    LeftOutImported,
    Line,
    ModuleUsed,
    OwnModuleRan,
    Settled,
    Tell,
    VariableSet,
    WarmAdvice,
)
from ..imports import importlib_bootstrap
from ..imports.module_origin import (
    OWN,
    STANDARD,
    ModuleOrigins,
    is_machinery,
    lineage,
    namespace,
    top_level,
)
from ..imports.patches import Patch, Patches
from ..imports.process_state import HOOK, PATCHED, ProcessState, Variables
from ..system.channel import Channel
from ..system.checkpoint_locks import HOLDER

if TYPE_CHECKING:
    from ..template.preloaded import Preloaded

_MOST_RECORDS = 5000


class _Loading(NamedTuple):
    name: str
    step: Imported | None
    began: float


class Recorder(importlib_bootstrap.Listener):
    """Reports *steps*: the outermost imports that a template could make in the script's stead."""

    def __init__(
        self,
        channel: Channel,
        tell: Tell,
        advice: WarmAdvice,
        preloaded: Preloaded | None,
    ) -> None:
        self._channel = channel
        self._tell = tell
        self._preloaded = preloaded
        self._records_left = _MOST_RECORDS if advice.learn else 0
        self._left_out = set(advice.left_out)
        self._prologue = advice.prologue
        self._guarding = True
        self._origins = preloaded.origins if preloaded else ModuleOrigins()
        if not preloaded:
            for folder in advice.own_packages:
                self._origins.count_as_installed(folder)
        self._patches = preloaded.patches if preloaded else Patches(self._origins)
        self._patched: set[str] = set()
        self._accepted: list[Patch] = []
        self._patched_by_libraries: set[str] = set()
        """By those that this worker imported itself, and that the template therefore missed."""
        self._process_state = ProcessState()
        self._variables = Variables({*advice.varying, HOLDER}, self._on_write)
        self._replaying = False
        self._statements: set[tuple[object, ...]] = set()
        self._uses: set[str] = set()
        self._loading: dict[int, list[_Loading]] = {}
        self._left_out_since = 0.0
        """When the outermost left-out import began, plus the time of the steps inside it."""
        self._callbacks: dict[str, list[Callable[[], None]]] = {}
        if preloaded:
            preloaded.hide()
        importlib_bootstrap.listen(self)

    def when_loaded(self, name: str, callback: Callable[[], None]) -> None:
        self._callbacks.setdefault(name, []).append(callback)
        self._run_callbacks()

    def settle(self) -> None:
        """Training has begun. What is imported from now on delays no restart."""
        self._record(Settled())
        self._records_left = 0

    def stop(self) -> None:
        """The script is over, so an exit handler's import must not have it redone."""
        self._guarding = False

    def wanted(self, name: str, names: Sequence[str], importer: Any) -> bool:
        is_statement = isinstance(importer, dict)
        # Libraries such as OmegaConf have import statements in their innermost loops.
        statement = (importer.get("__name__") if is_statement else None, name, *names)
        if statement in self._statements:
            return False
        if self._preloaded and (roots := self._preloaded.unclaimed(name, names)):
            self._claim(self._preloaded, roots)
        self._statements.add(statement)
        is_followed = bool(self._records_left or self._preloaded)
        return is_statement and is_followed and self._is_users(importer)

    def got(self, name: str, names: Sequence[str]) -> None:
        for used in (*lineage(name), *(f"{name}.{member}" for member in names)):
            if used in self._uses or used not in sys.modules:
                continue
            if self._origins.of_module(used) != OWN:
                self._uses.add(used)
                self._patches.watch(used)
                self._record(ModuleUsed(used))

    def begin(self, name: str) -> None:
        step = None
        loading = self._loading.setdefault(get_ident(), [])
        if not loading:
            self._record(Importing(True))
        if self._records_left and not self._is_left_out(name) and not self._inside_a_step():
            step = self._circumstances(name)
        elif self._is_outermost_left_out(name):
            self._left_out_since = time.monotonic()
        loading.append(_Loading(name, step, time.monotonic()))

    def end(self, name: str, error: BaseException | None) -> None:
        loading = self._loading[get_ident()]
        _, step, began = loading.pop()
        if not loading:
            self._record(Importing(False))
        if self._is_outermost_left_out(name):
            self._record(LeftOutImported(time.monotonic() - self._left_out_since))
            self._accept_patches(name)
        if error or name not in sys.modules:
            return
        self._run_callbacks(name)
        if step is None and not self._is_left_out(name):
            return
        place = self._origins.of_module(name)
        file = namespace(sys.modules[name]).get("__file__")
        if place == OWN and isinstance(file, str):
            self._record(OwnModuleRan(file))
        if step is None or place == OWN:
            return
        if step.by_user and place != STANDARD:
            self._accept_patches(name)
        seconds = time.monotonic() - began
        self._left_out_since += seconds
        self._record(step._replace(seconds=seconds, standard=place == STANDARD))

    def _accept_patches(self, module: str) -> None:
        """What an import changed is not the script's doing."""
        for patch in self._patches.accept():
            self._accepted.append(patch)
            if top_level(module) not in patch.table.packages:
                self._patched_by_libraries.update(PATCHED + name for name in patch.table.packages)

    def _claim(self, preloaded: Preloaded, roots: list[str]) -> None:
        circumstances = self._circumstances("")
        patches = [] if circumstances.by_user else [*self._accepted, *self._patches.replaced()]
        for root in roots:
            if not preloaded.is_unclaimed(root):
                continue
            step = circumstances._replace(module=root)
            disturbed = set(step.disturbed)
            if step.by_user:
                disturbed |= self._patched_by_libraries
            self._replaying = True
            try:
                mismatch = preloaded.claim(
                    root, self._variables.changes, disturbed, step.midway, patches
                )
            finally:
                self._replaying = False
            if mismatch and self._guarding:
                self._channel.send(mismatch)
                while True:  # the agent kills us; exiting would look like a failure to our peers
                    time.sleep(1)
            if root.partition(":")[0] in sys.modules and not self._inside_a_step():
                standard = self._origins.of_module(top_level(root)) == STANDARD
                self._record(step._replace(standard=standard))
        self._run_callbacks()

    def _circumstances(self, name: str) -> Imported:
        frames = []
        frame: FrameType | None = sys._getframe()
        while frame:
            if not is_machinery(frame.f_code.co_filename):
                frames.append(frame)
            frame = frame.f_back
        by_user = bool(frames) and self._is_users(frames[0].f_globals)
        lines = [
            Line(f.f_code.co_filename, f.f_lineno or 0)
            for f in frames
            if self._is_users(f.f_globals)
        ]
        disturbed = self._process_state.disturbed()
        in_prologue = (
            len(lines) == 1
            and frames[0].f_globals.get("__name__") == "__main__"
            and frames[0].f_lineno <= self._prologue
        )
        if by_user and not in_prologue:
            self._patched.update(PATCHED + package for package in self._patches.changed_packages())
            disturbed |= self._patched
        if by_user and self._hooked():
            disturbed.add(HOOK)
        return Imported(
            module=name,
            by_user=by_user,
            midway=by_user and not in_prologue,
            lazy=bool(frames) and frames[0].f_code.co_name == "__getattr__",
            lines=lines if by_user else [],
            disturbed=sorted(disturbed),
        )

    def _hooked(self) -> bool:
        """Whether code that no template runs has put a finder ahead of the usual one."""
        for finder in sys.meta_path:
            if finder is PathFinder:
                break
            home = getattr(finder, "__module__", None) or ""
            if home == "__main__" or self._is_left_out(home):
                return True
            if home in sys.modules and self._origins.of_module(home) == OWN:
                return True
        return False

    def _is_users(self, module: dict[str, Any]) -> bool:
        file = module.get("__file__")
        return module.get("__name__") == "__main__" or (
            isinstance(file, str) and file.startswith("/") and self._origins.of_file(file) == OWN
        )

    def _is_left_out(self, name: str) -> bool:
        return name in self._left_out or not self._left_out.isdisjoint(lineage(name))

    def _is_outermost_left_out(self, name: str) -> bool:
        outer = (other.name for other in self._loading[get_ident()])
        return self._is_left_out(name) and not any(map(self._is_left_out, outer))

    def _running(self) -> list[str]:
        """The modules whose code this thread is in, outermost first."""
        return [x.name for x in self._loading.get(get_ident(), ()) if x.name in sys.modules]

    def _inside_a_step(self) -> bool:
        return any(
            not self._is_left_out(name) and self._origins.of_module(name) != OWN
            for name in reversed(self._running())
        )

    def _on_write(self, name: str, value: str | None) -> None:
        if self._records_left:
            running = self._running()
            write = VariableSet(
                name=name,
                value=value,
                inherited=name not in self._variables.changes,
                inner=self._replaying or self._inside_a_step(),
                at_import=bool(running) and self._origins.of_module(running[-1]) != OWN,
            )
            self._record(write)

    def _record(self, news: ImportNews) -> None:
        if self._records_left:
            self._records_left -= 1
            self._tell(news)

    def _run_callbacks(self, just_loaded: str = "") -> None:
        for name in list(self._callbacks):
            spec = namespace(sys.modules.get(name)).get("__spec__")
            if spec and (name == just_loaded or not getattr(spec, "_initializing", False)):
                for callback in self._callbacks.pop(name, []):
                    callback()
