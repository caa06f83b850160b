"""Keeps a template for the node's workers: builds it, improves it, and gives up on it."""

from __future__ import annotations

import re
import shutil
import sys
import time
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, Callable, NamedTuple

from ..context import AgentContext
from ..formats.worker_messages import ImportNews, Mismatch, WarmAdvice
from ..imports.module_origin import top_level
from ..system.loop import Callback, Timer
from ..system.state_machine import StateMachine
from ..template import messages, plan
from ..template.plan import Import, Step, UnsafeImport
from . import explanation
from .cache import ImportCache
from .learning import ObservedImports
from .template_process import Answer, Died, Template, WorkersForked

_MOST_BUILDS = 6
_MOST_REDOS = 3
_WORTH_A_REBUILD = 0.03  # seconds of importing that a restart would save
_LATEST_REBUILD = 30.0
_QUIET = 1.5
_KILLED = "the template was killed"
_RENEW_SPARES_AFTER = 0.5  # after the new workers are through their own start
_FORK_TROUBLE = re.compile(
    r"in forked subprocess|(CUDA|HIP) (driver |error: )initialization (error|failed)"
    r"|cudaErrorInitializationError|CUDA_ERROR_NOT_INITIALIZED"
)
_STANDARD = getattr(sys, "stdlib_module_names", ())


class WorkerStart(NamedTuple):
    pids: list[int]
    """Of the forked workers. Empty: start them cold."""
    advice: WarmAdvice
    explanation: dict[str, Any]
    """For the `workers` event: whether the start was warm, and what stood in the way."""


class _State(Enum):
    PREPARING = auto()
    """The first template is being built."""
    IDLE = auto()
    WAITING = auto()
    """Workers are wanted, and their template is being built."""
    FORKING = auto()
    """The template has been asked for them."""
    WARM = auto()
    """They were forked."""
    MISMATCHED = auto()
    """One of them has found a difference, so the attempt is redone cold."""


_TRANSITIONS = {
    _State.PREPARING: {_State.IDLE},
    _State.IDLE: {_State.WAITING},
    _State.WAITING: {_State.FORKING, _State.IDLE},
    _State.FORKING: {_State.WARM, _State.WAITING, _State.IDLE},
    _State.WARM: {_State.MISMATCHED, _State.WAITING},
    _State.MISMATCHED: {_State.WAITING},
}


class _Request(NamedTuple):
    fds: Sequence[Sequence[int]]
    reply: Callable[[WorkerStart], None]
    is_a_redo: bool


class WarmStartManager:
    def __init__(self, context: AgentContext, varying: list[str]) -> None:
        self._context = context
        self._varying = varying
        self._state = StateMachine(_State.PREPARING, _TRANSITIONS)
        self._cache: ImportCache | None = None
        """None while warm start is off for good."""
        self._why_cold = _obstacle(context)
        self._ready: Template | None = None
        self._building: Template | None = None
        self._builds = 0
        self._built_for: list[Step] | None = []
        self._on_prepared: Callback = lambda: None
        self._request: _Request | None = None
        self._observed = ObservedImports(context.procs)
        self._compare_with: list[Step] = []
        self._unlearned = False
        self._quiet, self._rebuild = Timer(), Timer()
        self._build_began = self._build_took = 0.0
        self._mismatches: list[str] = []
        self._has_started = self._told_of_delay = False
        self._folders: list[str] = []
        """Temporary ones of the templates', which their workers share."""

    def prepare(self, on_prepared: Callback) -> None:
        """Call back once workers can be started without waiting for a template."""
        if not self._state.is_in(_State.PREPARING):
            on_prepared()
            return
        self._begin_afresh()
        self._on_prepared = on_prepared
        self._proceed()

    def revise(self) -> None:
        """The user has edited the script, so what stood against a warm start may be gone."""
        self._mismatches.clear()
        if self._cache:
            self._cache.take_arguments(self._context.script.command, self._context.procs)
        elif not self._state.is_in(_State.PREPARING):
            self._begin_afresh()

    def fork(self, fds: Sequence[Sequence[int]], reply: Callable[[WorkerStart], None]) -> None:
        self._observed = ObservedImports(self._context.procs)
        self._request = _Request(fds, reply, self._state.is_in(_State.MISMATCHED))
        self._state.go_to(_State.WAITING)
        if self._cache and self._cache.drop_if_edited():
            self._discard()
            self._build()
        self._proceed()

    def cancel(self) -> None:
        """Withdraw the request for workers, if there is one."""
        if self._state.is_in(_State.WAITING, _State.FORKING):
            self._state.go_to(_State.IDLE)
        if self._ready:
            self._ready.withdraw_request()

    def learn(self, local_rank: int, news: ImportNews) -> None:
        if self._cache is None or self._state.is_in(_State.MISMATCHED):
            return
        self._observed.add(local_rank, news)
        self._unlearned = True
        self._quiet.cancel()
        if self._context.config.held:
            return  # a build beside the workers would spoil the measurement, so learn at their end
        if self._observed.complete:
            # Not at once: a job that is just ending has no use for another template.
            self._quiet = self._context.loop.after(0.2, self._study)
        elif not self._observed.busy:
            self._quiet = self._context.loop.after(_QUIET, self._study)

    def attempt_over(self) -> None:
        if not self._state.is_in(_State.MISMATCHED):
            self._study()

    def blames_the_fork(self, error: str) -> bool:
        return self._state.is_in(_State.WARM) and bool(_FORK_TROUBLE.search(error))

    def mismatch(self, found: Mismatch) -> None:
        """A warm worker would differ from a cold one. The next start is cold, and teaches anew."""
        if not self._state.is_in(_State.WARM) or self._cache is None:
            return
        self._state.go_to(_State.MISMATCHED)
        module = found.module
        self._why_cold = f"{explanation.plain_name(module)} {found.reason}".lstrip()
        self._context.log.note(
            f"redoing the attempt cold, which uses up no restart: {self._why_cold}"
        )
        self._discard()
        self._quiet.cancel()
        # A stale value is put right by learning it again. If that did not help, the module goes.
        if module and (not found.variable or module in self._mismatches):
            unsafe = UnsafeImport(found.reason, found.move_to)
            self._cache.leave_out({module: unsafe}, {module: module})
            self._cache.save()
        self._mismatches.append(module)
        if not module or len(self._mismatches) >= _MOST_REDOS:
            self._cache = None

    def close(self) -> None:
        self._quiet.cancel()
        self._discard()
        self._cache = None
        while self._folders:
            shutil.rmtree(self._folders.pop(), ignore_errors=True)

    def _begin_afresh(self) -> None:
        context = self._context
        if context.config.python and not _obstacle(context):
            where = (context.config.cache_dir, context.config.python, context.script.command)
            self._cache = ImportCache(*where, context.procs, context.env, context.config.secrets)
            self._build()

    def _study(self) -> None:
        self._quiet.cancel()
        cache, observed = self._cache, self._observed
        if cache is None or not self._unlearned:
            return
        self._unlearned = False
        cache.read(observed.files)
        cache.uses |= observed.uses
        found = observed.study(cache.sources, self._compare_with, cache.certain)
        steps, gain = found.steps, found.gain
        if not (observed.complete or gain > 0):
            return  # a start that was cut short knows less than we do
        if plan.varying_names(cache.earlier) - plan.varying_names(steps):
            cache.clear_verdicts()  # what was left out for that variable's sake may now be fine
        cache.steps = cache.earlier = steps
        cache.stop = ""
        if observed.complete:
            cache.passed_over, cache.seconds = found.passed_over, found.lost
            self._tell_of_delay(cache)
        cache.save()
        if steps != self._built_for:
            self._improve(gain)

    def _improve(self, gain: float) -> None:
        """The less a restart would gain, the later: a short job must not pay for two templates."""
        self._builds, took = 0, self._build_took
        if not (self._ready or self._building) or gain > max(took, _WORTH_A_REBUILD):
            self._build()
        elif gain > _WORTH_A_REBUILD and not self._rebuild.pending:
            delay = min(took * took / gain, _LATEST_REBUILD)
            self._rebuild = self._context.loop.after(delay, self._build)

    def _tell_of_delay(self, cache: ImportCache) -> None:
        """Of one that was not known when the attempt started."""
        if not self._told_of_delay and (delay := explanation.delay(cache)):
            self._told_of_delay = True
            self._context.log.note(f"restarts will be slow: {explanation.describe(delay)}")

    def _build(self) -> None:
        cache = self._cache
        self._rebuild.cancel()
        if cache is None:
            return
        if self._building:
            self._building.close()
            self._building = None
        steps = self._built_for = cache.steps
        if steps is not None and not _has_a_library(plan.without(steps, cache.left_out)):
            self._why_cold = explanation.nothing_to_preload(cache, None)
            return
        build = messages.Build(
            command=self._context.script.command,
            steps=steps,
            left_out=cache.left_out,
            site=cache.site,
            uses=sorted(cache.uses),
            own_packages=cache.own_packages,
            opening=cache.opening,
            trial=self._context.config.held,
            varying=self._varying,
        )
        self._builds += 1
        self._build_began = time.monotonic()
        self._building = Template(self._context, build, self._on_answer)

    def _on_answer(self, template: Template, answer: Answer) -> None:
        cache = self._cache
        assert cache
        if isinstance(answer, messages.SiteDigest):
            if cache.site != answer.digest:
                cache.clear_verdicts()
                cache.site = answer.digest
        elif isinstance(answer, messages.Prediction):
            self._built_for = answer.steps
            cache.take_prediction(answer.steps, answer.stop, answer.files, answer.own_packages)
        elif isinstance(answer, messages.FolderMade):
            self._folders.append(answer.path)
        elif isinstance(answer, WorkersForked):
            self._answer(answer.pids)
            self._context.loop.after(_RENEW_SPARES_AFTER, self._renew_spares)
        elif isinstance(answer, messages.Built):
            self._on_built(cache, template, answer)
        elif template is self._ready:
            self._on_ready_lost(cache, answer)
        else:
            template.close()
            self._building = None
            self._on_build_failed(cache, answer)
        self._proceed()

    def _on_built(self, cache: ImportCache, template: Template, built: messages.Built) -> None:
        self._building, self._builds = None, 0
        self._build_took = time.monotonic() - self._build_began
        if not built.packages:
            self._why_cold = explanation.nothing_to_preload(cache, built.own_module)
            template.close()
            return
        if self._ready:
            self._ready.close()
        self._ready = template
        if self._state.is_in(_State.FORKING):  # ask the new one instead
            self._state.go_to(_State.WAITING)
        self._context.loop.after(_RENEW_SPARES_AFTER, self._renew_spares)

    def _on_ready_lost(self, cache: ImportCache, answer: Answer) -> None:
        self._discard()
        if self._state.is_in(_State.FORKING):
            self._state.go_to(_State.WAITING)
        if isinstance(answer, messages.Refusal):
            self._why_cold, self._cache = answer.reason, None
            return
        self._why_cold = _KILLED
        if isinstance(answer, messages.Stale):
            self._why_cold = answer.reason
            cache.stop_preloading_own_packages()
        self._context.log.note(
            f"importing the libraries again for the warm start: {self._why_cold}"
        )
        self._build()

    def _on_build_failed(self, cache: ImportCache, answer: Answer) -> None:
        trouble = "held an unsafe module"
        if isinstance(answer, messages.FoundUnsafe):
            # Stored too, since these steps stand in for those of the modules that are left out.
            cache.steps = cache.earlier = answer.steps
            cache.leave_out(answer.unsafe_modules, answer.left_out, answer.files)
            cache.seconds += answer.seconds
        elif isinstance(answer, Died) and answer.killed:
            trouble = "were killed"
        elif isinstance(answer, Died) and answer.loading:
            unsafe = UnsafeImport("ends or blocks the process at import")
            cache.leave_out({answer.loading: unsafe}, {answer.loading: answer.loading})
        else:
            self._why_cold = "the template process could not start"
            if isinstance(answer, messages.Refusal):
                self._why_cold = answer.reason
                if answer.of_any_plan:
                    self._discard()
            self._cache = cache if self._ready else None
            return
        cache.save()
        if self._builds < _MOST_BUILDS:
            asked_for = self._built_for
            self._build()
            self._built_for = asked_for
        else:
            self._why_cold = f"{self._builds} templates in a row {trouble}"

    def _renew_spares(self) -> None:
        if (
            not self._ready
            or not self._state.is_in(_State.WARM, _State.IDLE)
            or not self._has_started
        ):
            return
        config = self._context.config
        if config.max_restarts or config.max_nodes > 1 or config.hold:
            self._ready.fork_spares()
        elif config.held:
            self._ready.close()  # a measurement is never restarted, so free its memory
            self._ready = None

    def _discard(self) -> None:
        self._rebuild.cancel()
        for template in (self._ready, self._building):
            if template:
                template.close()
        self._ready = self._building = None
        self._built_for, self._builds = [], 0

    def _proceed(self) -> None:
        if self._building and not self._ready:
            return
        if self._state.is_in(_State.PREPARING):
            self._state.go_to(_State.IDLE)
            self._on_prepared()
        elif self._state.is_in(_State.WAITING) and self._ready and self._request:
            self._state.go_to(_State.FORKING)
            self._ready.request(self._request.fds)
        elif self._state.is_in(_State.WAITING):
            self._answer([])

    def _answer(self, pids: list[int]) -> None:
        request, cache = self._request, self._cache
        assert request
        self._state.go_to(_State.WARM if pids else _State.IDLE)
        self._has_started = True
        delay = explanation.delay(cache) if cache and not request.is_a_redo else None
        self._compare_with = cache.earlier if cache else []
        advice = WarmAdvice(
            learn=cache is not None,
            left_out=list(cache.left_out) if cache else [],
            own_packages=list(cache.own_packages.values()) if cache else [],
            prologue=cache.prologue if cache else 0,
            varying=self._varying,
        )
        self._told_of_delay = self._told_of_delay or delay is not None
        told = {
            "warm": bool(pids),
            "reason": None if pids else self._why_cold,
            "preloaded": self._ready.modules if pids and self._ready else 0,
            "left_out": explanation.offenders(cache) if cache else {},
            "incomplete": cache.stop if pids and cache else "",
            "delay": delay,
        }
        request.reply(WorkerStart(pids, advice, told))


def _has_a_library(steps: Sequence[Step]) -> bool:
    return any(isinstance(s, Import) and top_level(s.module) not in _STANDARD for s in steps)


def _obstacle(context: AgentContext) -> str:
    if context.config.cold:
        return "--cold"
    if context.config.python is None:
        return "--no-python"
    if context.config.framework == "mpi":
        return "MPI's library joins the other ranks as it is loaded"
    if context.config.torchrun and context.config.torchrun["virtual_local_rank"]:
        return "--virtual-local-rank gives each rank its own CUDA_VISIBLE_DEVICES"
    if not context.adopts_orphans:
        return "warm start needs Linux"
    return ""
