"""Weights & Biases, online and offline."""

from __future__ import annotations

import contextlib
import glob
import os
import struct
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, Callable

from ..interface import Runner
from ..logged_values import numbers
from ..wrapping import wrap
from .journal import Journal
from .runs import TrackerRuns

NAME = "W&B"

_EXIT_CODES = {"failed": 1, "stopped": 255}  # which W&B shows as killed
_BLOCK, _HEADER = 32768, struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4
_BLOCKS_READ = 256


def attach(runner: Runner, module: Any) -> None:
    adapter = _Adapter(runner.tracker_runs)
    wrap(getattr(module, "_WandbInit", None), adapter.set_run_id)
    wrap(getattr(module, "_WandbInit", None), adapter.init)
    run = getattr(module, "Run", None)
    wrap(run, adapter.log, "_log")
    wrap(run, adapter.finish, "_finish")
    wrap(getattr(sys.modules.get("wandb.sdk.wandb_config"), "Config", None), adapter._sanitize)


class _Adapter:
    def __init__(self, runs: TrackerRuns) -> None:
        self._runs = runs
        self._steps: dict[str, int] = {}
        """W&B's own, for each run. To ask its service would take a round trip."""
        self._may_change_the_config = False

    def set_run_id(self, real: Callable[..., None], init: Any, settings: Any, *args: Any) -> None:
        has_its_own_plan = settings.resume not in (None, "allow") or settings._noop
        has_its_own_plan = has_its_own_plan or settings.fork_from or settings.resume_from
        if self._runs.is_the_script and not has_its_own_plan:
            id = settings.run_id or self._runs.to_continue(NAME, _place(settings))
            if id and self._runs.was_open(NAME, id):
                settings.run_id = id
                settings.resume = settings.resume if settings._offline else "allow"
        real(init, settings, *args)

    def init(
        self, real: Callable[..., Any], init: Any, settings: Any, *args: Any, **kw: Any
    ) -> Any:
        place = _place(settings)  # before the server fills in the entity
        run = real(init, settings, *args, **kw)
        if not self._runs.is_the_script or run.id in self._steps:
            return run
        ours = self._runs.open(NAME, run.id, place)
        names = ("project", "entity", "run_name", "run_group", "root_dir", "mode", "base_url")
        known = {name: getattr(run._settings, name, None) for name in names}
        self._runs.tell_the_agent(ours, {**known, "api_key": settings.api_key}, "WANDB_")
        self._steps[run.id] = 0
        self._may_change_the_config = self._may_change_the_config or ours.is_continued
        with contextlib.suppress(Exception):  # no figure is worth the training
            self._steps[run.id] = _send_again(run, ours.journal) if ours.is_continued else run.step
        return run

    def log(
        self, real: Callable[..., None], run: Any, data: Any, step: Any = None, commit: Any = None
    ) -> None:
        id = run._settings.run_id
        ours, position = self._runs.get(NAME, id), None
        if ours is None or id not in self._steps or not isinstance(data, Mapping):
            return real(run, data, step, commit)
        if self._runs.is_the_script:
            position = ours.position(map(str, data))
        if ours.is_repeated(position):
            return None
        real(run, data, step, commit)
        is_late = step is not None and step < self._steps[id]  # W&B drops it
        at = max(self._steps[id], int(step or 0))
        is_committed = bool(step is None if commit is None else commit)
        self._steps[id] = at + (is_committed and not is_late)
        if self._runs.is_the_script and not is_late:
            values = {**numbers(data, already_fetched=True), "_timestamp": time.time()}
            values.update({name: x for name, x in data.items() if type(x) in (int, float, bool)})
            ours.journal.add(position, [at, is_committed, values])
        return None

    def finish(self, real: Callable[..., None], run: Any, *args: Any, **kw: Any) -> None:
        id = run._settings.run_id
        real(run, *args, **kw)
        if self._steps.pop(id, None) is not None and (ours := self._runs.get(NAME, id)):
            self._runs.ended(ours)

    def _sanitize(
        self,
        real: Callable[..., Any],
        config: Any,
        key: Any,
        val: Any,
        allow_val_change: Any = None,
    ) -> Any:
        """A continued run has its old config, as of a folder named after the time."""
        return real(config, key, val, allow_val_change or self._may_change_the_config or None)


def _place(settings: Any) -> object:
    return settings.base_url, settings.entity, settings.project, bool(settings._offline)


def _send_again(run: Any, journal: Journal) -> int:
    """What the run lacks of the journal. Return its next step."""
    settings = run._settings
    if settings._shared:  # it has no steps
        return 0
    step = has = _next_step_on_disk(settings) if settings._offline else run.step
    for at, is_committed, values in journal.entries:
        if at >= has:
            run._partial_history_callback(values, at, is_committed)
            step = at + is_committed
    if step:
        run._partial_history_callback({}, step, False)
    run._local_step = step
    return int(step)


def _next_step_on_disk(settings: Any) -> int:
    """Offline, each attempt has a folder of its own, and `wandb sync` joins them by their id."""
    from wandb.proto.wandb_internal_pb2 import Record

    id, steps = glob.escape(settings.run_id), [-1]
    for path in glob.glob(os.path.join(glob.escape(settings.wandb_dir), "*", f"run-{id}.wandb")):
        for data in _last_records(path):
            with contextlib.suppress(Exception):  # the rest of one that began before these blocks
                record = Record.FromString(data)
                steps += [record.history.step.num] * record.HasField("history")
    return max(steps) + 1


def _last_records(path: str) -> Iterator[bytes]:
    """The file is a log as LevelDB's: blocks of pieces, behind a header as long as theirs."""
    with open(path, "rb") as file:
        first = max(os.path.getsize(path) // _BLOCK - _BLOCKS_READ, 0)
        file.seek(first * _BLOCK)
        at, record = 0 if first else _HEADER.size, b""
        while block := file.read(_BLOCK):
            while at + _HEADER.size <= len(block):
                _, size, kind = _HEADER.unpack_from(block, at)
                at += _HEADER.size + size
                record += block[at - size : at]
                if kind in (_WHOLE, _LAST) and at <= len(block):
                    yield record
                    record = b""
            at = 0


def end(journal: Journal, settings: dict[str, Any], state: str) -> None:
    import wandb

    os.environ.pop("WANDB_SERVICE", None)  # it was the worker's
    quiet = {"console": "off", "save_code": False, "x_disable_meta": True, "x_disable_stats": True}
    given = wandb.Settings(**{name: x for name, x in settings.items() if x}, **quiet)
    run = wandb.init(
        id=journal.owner.id, resume=None if given._offline else "allow", settings=given
    )
    try:
        _send_again(run, journal)
    finally:
        run.finish(_EXIT_CODES[state])
        wandb.teardown()
