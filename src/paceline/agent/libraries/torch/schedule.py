"""The optimisers' settings and schedules, as a part of a snapshot.

Loading an optimiser would also load its old learning rate. So the settings that it had when it was
fresh are stored too. Where today's fresh ones differ, today's win.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, Callable

import torch

from ...state.interface import Captured, Restoring
from . import models

_Settings = list[dict[str, Any]]
"""Of each group of one optimiser."""
_NO_SETTINGS = ("params", "param_names")
_PROGRESS = ("last_epoch", "_step_count", "_last_lr", "_is_initial", "_get_lr_called_within_step")


class Schedule:
    """Make it while the optimisers and schedulers are fresh."""

    name = "schedule"
    is_in_checkpoints = False

    def __init__(
        self, optimizers: Callable[[], Sequence[Any]], schedulers: Callable[[], Sequence[Any]]
    ) -> None:
        self._optimizers = optimizers
        self.schedulers: Callable[[], list[Any]] = lambda: [
            _unwrapped(x) for x in schedulers() if x is not None
        ]
        self._fresh = _copied(self._now())
        self.paces: dict[int, float] = {}
        """By the id of a scheduler: its new steps for each old one, where epochs set its length."""

    def capture(self) -> Captured:
        factors = [_factors(scheduler) for scheduler in self.schedulers()]
        return Captured(own={**self._now(), "fresh": self._fresh, "factors": factors})

    def restore(self, saved: Captured, how: Restoring) -> None:
        stored, schedulers = saved.own, self.schedulers()
        then = stored.get("fresh")
        for number, optimizer in enumerate(self._optimizers()[: len(stored["groups"])]):
            own = [at for at, x in enumerate(schedulers) if _is_of(x, optimizer)]
            has_changed = False
            if then and number < len(then["groups"]):
                first = [at for at in own if at < len(self._fresh["schedulers"])]
                has_changed = self._tell_changes(number, first, stored, how)
            if has_changed:
                self._restore_with_changes(number, optimizer, first, stored)
            else:
                _set(optimizer, stored["groups"][number])
                for at in own:
                    if at < len(stored["schedulers"]):
                        schedulers[at].load_state_dict(_copied(stored["schedulers"][at][1]))

    def settings(self) -> object:
        """Of the fresh optimisers, for the identity."""
        return _plain(self._fresh["groups"])

    def impose(self, how: Restoring) -> None:
        """Let all of today's settings win over a checkpoint's, whose first ones are not known."""
        stored = _copied(self._now())
        for number, optimizer in enumerate(self._optimizers()):
            own = [at for at, x in enumerate(self.schedulers()) if _is_of(x, optimizer)]
            self._restore_with_changes(number, optimizer, own, {**stored, "fresh": stored})
            _tell(stored["groups"][number], _settings(optimizer), how)

    def _now(self) -> dict[str, Any]:
        return {
            "groups": [_settings(optimizer) for optimizer in self._optimizers()],
            "schedulers": [(type(x).__name__, x.state_dict()) for x in self.schedulers()],
        }

    def _tell_changes(self, number: int, own: list[int], stored: Any, how: Restoring) -> bool:
        then, today = stored["fresh"], self._fresh
        has_changed = _tell(then["groups"][number], today["groups"][number], how)
        if _has_lost_its_scheduler(then, today):
            how.note(f"the scheduler was {then['schedulers'][0][0]}, and is now none")
            has_changed = True
        for at in own:
            kind, fresh = today["schedulers"][at]
            old: dict[str, Any]
            old_kind, old = then["schedulers"][at] if at < len(then["schedulers"]) else ("none", {})
            if kind != old_kind:
                how.note(f"the scheduler was {old_kind}, and is now {kind}")
                has_changed = True
                continue
            for name in sorted(fresh.keys() & old.keys() - {"base_lrs", *_PROGRESS}):
                if _is_a_setting(fresh[name]) and not _same(old[name], fresh[name]):
                    if type(fresh[name]) in (int, float, str, bool):
                        how.note(
                            f"the scheduler's {name} was {old[name]}, and is now {fresh[name]}"
                        )
                    has_changed = True
            step = _step_of(stored["schedulers"][at][1])
            factors = _factors(self.schedulers()[at], step)
            if not _same(factors, stored["factors"][at]):
                how.note(
                    f"the schedule's factor was {stored['factors'][at][0]:.6g}, and is now "
                    f"{factors[0]:.6g}"
                )
                has_changed = True
        return has_changed

    def _restore_with_changes(
        self, number: int, optimizer: Any, own: list[int], stored: Any
    ) -> None:
        schedulers, then, today = self.schedulers(), stored["fresh"], self._fresh
        groups = _copied(stored["groups"][number])
        for group, old, new in zip(groups, then["groups"][number], today["groups"][number]):
            changed = {k: x for k, x in new.items() if not _same(old.get(k), x)}
            if "lr" in changed and old["lr"]:  # a plateau or the script may have lowered it since
                changed["lr"] = new["lr"] * (group["lr"] / old["lr"])
            group.update(_copied(changed))
        replayed = [at for at in own if _follows_its_step(schedulers[at])]
        starts_anew = replayed or _has_lost_its_scheduler(then, today)
        for group, new in zip(groups, today["groups"][number]) if starts_anew else ():
            group.update({k: _copied(new[k]) for k in ("lr", "initial_lr") if k in new})
        _set(optimizer, groups)
        steps = {}
        for at in own:
            kind, fresh = today["schedulers"][at]
            earlier: Any = (
                stored["schedulers"][min(at, len(stored["schedulers"]) - 1)]
                if stored["schedulers"]
                else ("", {})
            )
            state = _copied(fresh)
            if at in replayed:
                done = _step_of(earlier[1]) - _step_of(fresh)
                steps[at] = round(done * self.paces.get(id(schedulers[at]), 1))
            elif earlier[0] == kind:
                old = then["schedulers"][at][1]
                state = {
                    k: x if _same(old.get(k), fresh.get(k)) else fresh[k]
                    for k, x in earlier[1].items()
                }
            schedulers[at].load_state_dict(state)
        _replay({schedulers[at]: count for at, count in steps.items()})


def is_a_scheduler(value: Any) -> bool:
    return hasattr(_unwrapped(value), "optimizer") and hasattr(value, "step")


def without_parameters(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in _NO_SETTINGS}


def _settings(optimizer: Any) -> _Settings:
    return [without_parameters(group) for group in optimizer.param_groups]


def _set(optimizer: Any, settings: _Settings) -> None:
    for group, stored in zip(optimizer.param_groups, settings):
        for name, value in stored.items():
            if isinstance(group.get(name), torch.Tensor):  # a CUDA graph may hold it
                group[name].copy_(torch.as_tensor(value))
            else:
                group[name] = value


def _tell(then: _Settings, today: _Settings, how: Restoring) -> bool:
    changes = set()
    for old, new in zip(then, today):
        has_a_first_rate = "initial_lr" in old and "initial_lr" in new
        for name in old.keys() & new.keys():
            if not _same(old[name], new[name]):
                is_derived = name == "lr" and has_a_first_rate
                changes.add("" if is_derived else f"{name} was {old[name]}, and is now {new[name]}")
    for change in sorted(filter(None, changes)):
        how.note(f"the optimiser's {change.removeprefix('initial_')}")
    return bool(changes)


def _same(first: Any, second: Any) -> bool:
    return _plain(first) == _plain(second)  # type: ignore[no-any-return]


def _plain(value: Any) -> Any:
    """Something that `==` compares by value. What has none, as a function has not, is left out."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return repr(value) if type(value) in (int, float, str, bool) else None


def _has_lost_its_scheduler(then: Any, today: Any) -> bool:
    return bool(then["schedulers"]) and not today["schedulers"]


def _is_a_setting(value: Any) -> bool:
    return _plain(value) is not None


def _unwrapped(scheduler: Any) -> Any:
    while type(scheduler).__name__ in ("AcceleratedScheduler", "DeepSpeedSchedulerWrapper"):
        scheduler = scheduler.scheduler
    return scheduler


def _is_of(scheduler: Any, optimizer: Any) -> bool:
    its = models.unwrap_optimizer(getattr(scheduler, "optimizer", optimizer))
    if its is optimizer or getattr(optimizer, "optimizer", None) is its:
        return True
    # DeepSpeed makes an Adagrad anew, from the groups of the one that it was given.
    return any(x is optimizer.param_groups[0] for x in getattr(its, "param_groups", ()))


def _step_of(state: dict[str, Any]) -> int:
    if "last_epoch" not in state and state.get("_schedulers"):
        return _step_of(state["_schedulers"][0])
    return int(state.get("last_epoch", state.get("last_batch_iteration", 0)))


def _follows_its_step(scheduler: Any) -> bool:
    """Unlike one that follows a metric, it can be run forward from the start."""
    is_torchs = isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler)
    return is_torchs and not hasattr(scheduler, "num_bad_epochs")


def _factors(scheduler: Any, step: int | None = None) -> list[float]:
    """The state of a schedule that is a function does not show an edit of it."""
    at = getattr(scheduler, "last_epoch", 0) if step is None else step
    functions = getattr(scheduler, "lr_lambdas", ())
    return [
        float(function(at)) for function in functions if not getattr(function, "__dict__", None)
    ]


def _replay(steps: dict[Any, int]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a scheduler that steps before its optimiser
        for scheduler, count in steps.items():
            if type(scheduler) is torch.optim.lr_scheduler.LambdaLR and count > 1:
                scheduler.last_epoch += count - 1
                count = 1
            for _ in range(min(count, getattr(scheduler, "total_steps", count + 1) - 1)):
                scheduler.step()


def _copied(value: Any) -> Any:
    """Not by `deepcopy`, since a script's own scheduler may put anything into its state."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is list:
        return [_copied(item) for item in value]
    return value.clone() if isinstance(value, torch.Tensor) else value
