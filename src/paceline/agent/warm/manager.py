"""Keeps a template for the node's workers: builds it, improves it, and gives up on it."""

from __future__ import annotations

import re
import shutil
import sys
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

from ..context import Host
from ..imports.module_origin import top_level
from ..system.connection import Message
from ..system.loop import Callback, Timer
from ..template import plan
from ..template.journal import Offence, offences_from_json
from ..template.plan import Import, Step
from . import explanation
from .cache import Profile
from .learning import Lessons
from .template_process import Template

_MOST_BUILDS = 6
_MOST_REDOS = 3
_WORTH_A_REBUILD = 0.03  # seconds of importing that a restart would save
_QUIET = 1.5
_RESTOCK = 0.5  # after the new workers are through their own start
_FORK_TROUBLE = re.compile(
    r"in forked subprocess|(CUDA|HIP) (driver |error: )initialization (error|failed)"
    r"|cudaErrorInitializationError|CUDA_ERROR_NOT_INITIALIZED"
)
_STANDARD = getattr(sys, "stdlib_module_names", ())


class Start(NamedTuple):
    pids: list[int]
    """Of the forked workers. Empty: start them cold."""
    advice: dict[str, Any]
    """For each worker's runner."""
    account: dict[str, Any]
    """For the user: whether the start was warm, and what stood in the way."""


class _Request(NamedTuple):
    fds: Sequence[Sequence[int]]
    reply: Callable[[Start], None]


class Warmer:
    def __init__(self, host: Host, varying: list[str]) -> None:
        self._host = host
        self._varying = varying
        self._profile: Profile | None = None
        """None while warm start is off for good."""
        self._why_cold = _obstacle(host)
        self._ready: Template | None = None
        self._building: Template | None = None
        self._builds = 0
        self._built_for: list[Step] | None = []
        self._on_prepared: Callback | None = None
        self._request: _Request | None = None
        self._forking = False
        self._started = False
        self._warm = False
        self._lessons = Lessons(host.procs)
        self._compare_with: list[Step] = []
        self._unlearned = False
        self._quiet = Timer()
        self._mismatches: list[str] = []
        self._redoing = False
        self._told_of_delay = False
        self._folders: list[str] = []
        """Temporary ones of the templates', which their workers share."""

    def prepare(self, on_prepared: Callback) -> None:
        """Call back once workers can be started without waiting for a template."""
        host = self._host
        if not self._why_cold and host.orders.python:
            where = (host.orders.cache_dir, host.orders.python, host.orders.command)
            self._profile = Profile(*where, host.procs, host.env, host.orders.secrets)
            self._build()
        self._on_prepared = on_prepared
        self._proceed()

    def fork(self, fds: Sequence[Sequence[int]], reply: Callable[[Start], None]) -> None:
        self._lessons = Lessons(self._host.procs)
        self._request = _Request(fds, reply)
        if self._profile and self._profile.drop_if_edited():
            self._discard()
            self._build()
        self._proceed()

    def cancel(self) -> bool:
        """Withdraw the request, unless the workers are being forked already."""
        if not self._forking:
            self._request = None
        return not self._forking

    def learn(self, local_rank: int, message: Message) -> None:
        if self._profile is None or self._redoing:
            return
        self._lessons.add(local_rank, message)
        self._unlearned = True
        self._quiet.cancel()
        if self._host.orders.held:
            return  # a build beside the workers would spoil the measurement, so learn at their end
        if self._lessons.complete:
            # Not at once: a job that is just ending has no use for another template.
            self._quiet = self._host.loop.after(0.2, self._study)
        elif not self._lessons.busy:
            self._quiet = self._host.loop.after(_QUIET, self._study)

    def attempt_over(self) -> None:
        if not self._redoing:
            self._study()

    def blames_the_fork(self, error: str) -> bool:
        return self._warm and bool(_FORK_TROUBLE.search(error))

    def mismatch(self, found: Message) -> None:
        """A warm worker would differ from a cold one. The next start is cold, and teaches anew."""
        if self._redoing or self._profile is None:
            return
        module = found.get("module")
        self._why_cold = (
            f"{explanation.plain_name(module)} {found['reason']}" if module else found["reason"]
        )
        self._host.log.note(f"redoing the attempt cold, at no restart's cost: {self._why_cold}")
        self._discard()
        self._quiet.cancel()
        self._redoing = True
        # A stale value is put right by learning it again. If that did not help, the module goes.
        if module and ("variable" not in found or module in self._mismatches):
            offence = Offence(found["reason"], found["move_to"])
            self._profile.leave_out({module: offence}, {module: module})
            self._profile.save()
        self._mismatches.append(module or "")
        if not module or len(self._mismatches) >= _MOST_REDOS:
            self._profile = None

    def close(self) -> None:
        self._quiet.cancel()
        self._discard()
        self._profile = None
        while self._folders:
            shutil.rmtree(self._folders.pop(), ignore_errors=True)

    def _study(self) -> None:
        self._quiet.cancel()
        profile, lessons = self._profile, self._lessons
        if profile is None or not self._unlearned:
            return
        self._unlearned = False
        profile.read(lessons.files)
        profile.uses |= lessons.uses
        found = lessons.study(profile.sources, self._compare_with, profile.certain)
        steps, gain = found.steps, found.gain
        if not (lessons.complete or gain > 0):
            return  # a start that was cut short knows less than we do
        if plan.varying_names(profile.earlier) - plan.varying_names(steps):
            profile.clear_verdicts()  # what was left out for that variable's sake may now be fine
        profile.steps = profile.earlier = steps
        profile.stop = ""
        if lessons.complete:
            profile.passed_over, profile.seconds = found.passed_over, found.lost
            self._tell_of_delay(profile)
        profile.save()
        have_one = self._ready or self._building
        if steps != self._built_for and (gain > _WORTH_A_REBUILD or not have_one):
            self._builds = 0
            self._build()

    def _tell_of_delay(self, profile: Profile) -> None:
        """Of one that was not known when the attempt started."""
        if not self._told_of_delay and (delay := explanation.delay(profile)):
            self._told_of_delay = True
            self._host.log.note(f"restarts will be slow: {explanation.describe(delay)}")

    def _build(self) -> None:
        profile = self._profile
        assert profile
        if self._building:
            self._building.close()
            self._building = None
        steps = self._built_for = profile.steps
        if steps is not None and not _has_a_library(plan.without(steps, profile.left_out)):
            self._why_cold = explanation.nothing_to_preload(profile, None)
            return
        order = {
            "type": "build",
            "command": self._host.orders.command,
            "steps": None if steps is None else plan.to_json(steps),
            "left_out": profile.left_out,
            "site": profile.site,
            "uses": sorted(profile.uses),
            "own_packages": profile.own_packages,
            "opening": profile.opening,
            "trial": self._host.orders.held,
            "varying": self._varying,
        }
        self._builds += 1
        self._building = Template(self._host, order, self._on_answer)

    def _on_answer(self, template: Template, answer: Message) -> None:
        profile, kind = self._profile, answer["type"]
        assert profile
        if kind == "site":
            if profile.site != answer["digest"]:
                profile.clear_verdicts()
                profile.site = answer["digest"]
        elif kind == "predicted":
            self._built_for = plan.from_json(answer["steps"])
            profile.take_prediction(
                self._built_for, answer["stop"], answer["files"], answer["own_packages"]
            )
        elif kind == "folder":
            self._folders.append(answer["path"])
        elif kind == "workers":
            self._forking = False
            self._answer(answer["pids"])
            self._host.loop.after(_RESTOCK, self._restock)
        elif kind == "built":
            self._on_built(template)
        else:
            self._on_lost(profile, template, answer)
        self._proceed()

    def _on_built(self, template: Template) -> None:
        assert self._profile
        self._building, self._builds = None, 0
        if not template.summary["packages"]:
            self._why_cold = explanation.nothing_to_preload(
                self._profile, template.summary["own_module"]
            )
            template.close()
        elif self._forking:
            self._building = template  # the old one is in use this instant
            self._host.loop.after(0.05, lambda: self._retry_swap(template))
        else:
            if self._ready:
                self._ready.close()
            self._ready = template
            self._host.loop.after(_RESTOCK, self._restock)

    def _retry_swap(self, template: Template) -> None:
        if self._building is template:
            self._on_built(template)
            self._proceed()

    def _on_lost(self, profile: Profile, template: Template, answer: Message) -> None:
        template.close()
        kind = answer["type"]
        if template is self._ready:
            self._forking = False
            self._discard()
            self._why_cold = answer.get("reason", "the template was killed")
            if kind == "refused":
                self._profile = None
            else:
                self._host.log.note(f"importing afresh for the warm start: {self._why_cold}")
                if kind == "stale":
                    profile.stop_preloading_own_packages()
                self._build()
            return
        self._building = None
        if kind == "offended":
            # Stored too, since these steps stand in for those of the modules that are left out.
            profile.steps = profile.earlier = plan.from_json(answer["steps"])
            offences = offences_from_json(answer["offences"])
            profile.leave_out(offences, answer["left_out"], answer["files"])
            profile.seconds += answer["seconds"]
        elif kind == "died" and template.loading:
            module = template.loading
            offence = Offence("ends or blocks the process at import")
            profile.leave_out({module: offence}, {module: module})
        else:
            self._why_cold = answer.get("reason", "the template process could not start")
            self._profile = profile if self._ready else None
            return
        profile.save()
        if self._builds < _MOST_BUILDS:
            asked_for = self._built_for
            self._build()
            self._built_for = asked_for
        else:
            self._why_cold = f"{self._builds} templates in a row held an unsafe module"

    def _restock(self) -> None:
        if not self._ready or self._forking or not self._started:
            return
        if self._host.orders.max_restarts or self._host.orders.max_nodes > 1:
            self._ready.stock()
        else:
            self._ready.close()  # nothing more will be forked, so free its memory
            self._ready = None

    def _discard(self) -> None:
        for template in (self._ready, self._building):
            if template:
                template.close()
        self._ready = self._building = None
        self._built_for, self._builds = [], 0

    def _proceed(self) -> None:
        if self._building and not self._ready:
            return
        if self._on_prepared:
            callback, self._on_prepared = self._on_prepared, None
            callback()
        elif self._request and not self._forking:
            if self._ready:
                self._forking = True
                self._ready.request(self._request.fds)
            else:
                self._answer([])

    def _answer(self, pids: list[int]) -> None:
        request, self._request = self._request, None
        assert request
        profile = self._profile
        delay = explanation.delay(profile) if profile and not self._redoing else None
        self._started, self._warm, self._redoing = True, bool(pids), False
        self._compare_with = profile.earlier if profile else []
        advice = {
            "learn": profile is not None,
            "left_out": list(profile.left_out) if profile else [],
            "own_packages": list(profile.own_packages.values()) if profile else [],
            "prologue": profile.prologue if profile else 0,
            "varying": self._varying,
        }
        self._told_of_delay = self._told_of_delay or delay is not None
        told = {
            "warm": self._warm,
            "reason": None if pids else self._why_cold,
            "preloaded": self._ready.summary["modules"] if pids and self._ready else 0,
            "left_out": explanation.offenders(profile) if profile else {},
            "incomplete": profile.stop if pids and profile else "",
            "delay": delay._asdict() if delay else None,
        }
        request.reply(Start(pids, advice, told))


def _has_a_library(steps: Sequence[Step]) -> bool:
    return any(isinstance(s, Import) and top_level(s.module) not in _STANDARD for s in steps)


def _obstacle(host: Host) -> str:
    if host.orders.cold:
        return "--cold"
    if host.orders.python is None:
        return "--no-python"
    if host.orders.framework == "mpi":
        return "MPI's library joins the other ranks as it is loaded"
    if host.orders.torchrun and host.orders.torchrun["virtual_local_rank"]:
        return "--virtual-local-rank gives each rank its own CUDA_VISIBLE_DEVICES"
    if not host.adopts_orphans:
        return "warm start needs Linux"
    return ""
