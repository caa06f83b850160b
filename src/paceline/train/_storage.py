"""Writes and reads the folders of a `Checkpoint`. Every rank calls every method."""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import math
import os
import shutil
import sys
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as states

from paceline.agent import emit
from paceline.agent.libraries.torch.models import lasting, unwrap
from paceline.train import _by_rank, _checksums, _contents, _recutting, _tensors
from paceline.train._changes import Changes, MisfitError
from paceline.train._checksums import DamagedError
from paceline.train._folder import Folder
from paceline.train._nodes import Nodes

_dcp: Any = dcp  # its functions are not exported in a way that type checkers accept

_COUNTERS = ("steps", "epoch", "samples")
_STORAGE = "storage"
"""The key in a rank's file under which all lies that is not the caller's `own`."""


class Extras(NamedTuple):
    """What a checkpoint holds besides the model and the optimiser."""

    position: dict[str, Any]
    others: dict[str, Any]
    """Rank 0's, except for those that are sharded."""
    own: dict[str, Any] | None
    """This rank's random state and buffers. None when loaded at another world size."""
    origin: Any = None
    """Any JSON value, which is rank 0's. None in an older checkpoint."""
    parts: Any = None
    """Anything of this rank's that can be pickled. At another world size, it is rank 0's."""


class Saved(NamedTuple):
    serial: int
    steps: int
    is_finite: bool = True


class _Verdict(NamedTuple):
    steps: int
    damaged: str
    """The path of such a file."""
    is_finite: bool = True


class Storage:
    def __init__(
        self,
        folder: Folder,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | None,
        shards: Any = None,
    ) -> None:
        """`shards`: the loop's `OwnShards`, if it has any. They hold the optimiser's state."""
        if shards:
            model, optimizer = unwrap(model), None
        self._shards = shards
        self.rank, self.world = 0, 1
        if dist.is_available() and dist.is_initialized():
            self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self._folder, self._model, self._optimizer = folder, model, optimizer
        self._changes = Changes(model, optimizer)
        # A group of our own: these collectives run beside the script's, and on the CPU.
        self._group = dist.new_group(backend="gloo") if self.world > 1 else None
        self._writer = ThreadPoolExecutor(1, "paceline-checkpoint")
        self._writing: Future[Saved] | None = None
        self._nodes = Nodes(folder, self._group)
        self.serials = self._nodes.serials
        """Of the checkpoints that were there at the start, the oldest first."""
        self._serial = max(self.serials, default=0)
        if not emit.check_at_the_end(self.wait):
            atexit.register(self._wait_at_exit)

    def newest_sound(self, least_steps: int, most_steps: float = math.inf) -> Path | None:
        """The newest that is whole and finite. None also if it has fewer steps.

        Raises if only damaged ones could have served, and no snapshot is there.
        """
        last_damaged = ""
        later = self._later_than(most_steps) if most_steps < math.inf else []
        for serial in (x for x in reversed(self.serials) if x not in later):
            path = self._folder.whole(serial)
            verdicts = self._nodes.gather(self._examine(path, least_steps))
            if damaged := next(filter(None, (verdict.damaged for verdict in verdicts)), ""):
                self._folder.pass_over(serial)
                problem = f"{damaged} is damaged"
                if self._folder.is_uploaded:  # the very first may have been on its way
                    problem += ", or never reached S3"
                elif not least_steps:
                    last_damaged = damaged
            elif verdicts[0].steps < least_steps:
                return None
            elif all(verdict.is_finite for verdict in verdicts):
                return path
            else:
                self._folder.note_not_finite(serial)
                problem = f"{path} has weights that are not finite"
            if last_damaged and serial == self.serials[0]:
                raise RuntimeError(
                    f"{last_damaged} is damaged, and no earlier checkpoint is left. To start over, "
                    f"move {self._folder.path} away"
                )
            if self.rank == 0:
                emit.warn(f"{problem}, so that checkpoint is skipped")
        return None

    def keep_one_more(self) -> None:
        self._folder.keep += 1

    def set_aside_after(self, steps: int) -> int:
        """Return the serial of the newest that is left."""
        later = self._later_than(steps)
        if self.rank == 0 and later:
            self._folder.set_aside(later, f"after-step-{steps}-{os.urandom(2).hex()}")
        self._nodes.gather(None)
        self.serials = [x for x in self.serials if x not in later]
        self._serial = max(self.serials, default=0)
        return self._serial

    def _later_than(self, steps: float) -> list[int]:
        """With the damaged ones that follow, whose steps are not known."""
        later: list[int] = []
        for serial in self.serials if self.rank == 0 else ():
            with contextlib.suppress(DamagedError):
                if _checksums.read_facts(self._folder.whole(serial))["steps"] > steps:
                    later = [x for x in self.serials if x >= serial]
                    break
        return list(self._nodes.gather(later)[0])

    def facts(self, path: Path) -> dict[str, Any]:
        return self._nodes.gather(_checksums.read_facts(path) if self.rank == 0 else {})[0]

    def _examine(self, path: Path, least_steps: int) -> _Verdict:
        """The ranks that see rank 0's folder read a share each."""
        readers = self._nodes.with_rank_0
        share = (readers.index(self.rank), len(readers)) if self.rank in readers else None
        verdict, needs_a_look = _Verdict(0, ""), False
        try:
            if share:
                facts = _checksums.read_facts(path)
                verdict = _Verdict(facts["steps"], "", facts.get("finite", True))
                if verdict.is_finite and verdict.steps >= least_steps:
                    _checksums.verify(path, facts, *share)
                    needs_a_look = "finite" not in facts
        except DamagedError as error:
            verdict = _Verdict(0, str(error))
        is_whole = not any(self._nodes.gather(verdict.damaged))
        if share and needs_a_look and is_whole:
            return verdict._replace(is_finite=self._holds_finite_weights(path, *share))
        return verdict

    def _holds_finite_weights(self, path: Path, reader: int, readers: int) -> bool:
        """Without touching the model, which may have to start afresh."""
        stored = _contents.read(path)
        names = sorted(x for x in self._changes.parameters() if ("model", x) in stored)
        for name in names[reader::readers]:
            weights: dict[str, Any] = {name: _contents.empty(stored["model", name])}
            try:
                self._call(_dcp.load, {"model": weights}, path, alone=True)
            except _RankError as error:
                raise RuntimeError(f"cannot load the checkpoint {path}: {error}") from None
            if not _tensors.is_finite(weights[name], name in self._changes.infinite):
                return False
        return True

    def load(self, path: Path) -> Extras:
        with self._nodes.within_reach(path) as copy:
            try:
                return self._load(copy)
            except (_RankError, MisfitError) as error:
                raise RuntimeError(f"cannot load the checkpoint {path}: {error}") from None

    def _load(self, path: Path) -> Extras:
        facts = _checksums.read_facts(path)
        is_own = facts["world_size"] == self.world
        if facts.get("differs_by_rank") and not is_own:
            raise MisfitError(
                f"{facts['differs_by_rank']} differs between the {facts['world_size']} ranks that "
                f"saved it, and there are now {self.world}. Use {facts['world_size']} ranks, or "
                "another folder"
            )
        # The checkpoint is the user's own, and DCP's metadata is a pickle in any case.
        others = torch.load(path / "others.pt", map_location="cpu", weights_only=False)
        own = torch.load(
            path / f"random-{self.rank if is_own else 0}.pt", "cpu", weights_only=False
        )
        more = own.pop(_STORAGE, {}) if own else {}
        if not is_own and _recutting.shards_in(more):
            files = (path / f"random-{rank}.pt" for rank in range(facts["world_size"]))
            by_rank = [torch.load(x, "cpu", weights_only=False, mmap=True)[_STORAGE] for x in files]
            for key in more.keys() & {"parts", "others"}:
                more[key] = _recutting.for_this_rank([x[key] for x in by_rank], self._model)
        others.update(more.get("others", {}))
        if (path / "shards-0.pt").exists() != bool(self._shards):
            raise MisfitError(
                f"it was saved {'without' if self._shards else 'with'} DeepSpeed or "
                "ZeroRedundancyOptimizer. Train as it was saved, or use another folder"
            )
        if more:
            self._changes.restore(more["changes"])
        self._load_states(path, more.get("by_rank", {}) if is_own else {})
        if self._shards:
            self._load_shards(self._own_shards(path) or path / "shards-0.pt")
        position = {**more.get("position", {}), **{name: facts[name] for name in _COUNTERS}}
        own = own if is_own and own else None
        return Extras(position, others, own, facts.get("origin"), more.get("parts"))

    def _load_states(self, path: Path, by_rank: dict[_by_rank.Key, Any]) -> None:
        stored, parameters = _contents.read(path), self._changes.parameters()
        with _contents.thawed(stored if self._optimizer else {}, parameters):
            state = self._state(any(key[0] == "optimizer" for key in stored))
            held = {name for names in self._nodes.gather(list(state["model"])) for name in names}
            if unused := [key[1] for key in stored if key[0] == "model" and key[1] not in held]:
                raise MisfitError(
                    f"it has {unused[0]}, which the model lacks. Make every parameter before the "
                    "Checkpoint, or use another folder"
                )
            if "optimizer" in state:
                _contents.fit_optimizer(state["optimizer"], stored, parameters)
            aside = _by_rank.set_aside(state, by_rank)
            # Or torch would miss a parameter of FSDP 1 of which this rank has no part.
            planner = _dcp.DefaultLoadPlanner(flatten_sharded_tensors=False)
            self._call(functools.partial(_dcp.load, planner=planner), state, path)
            _by_rank.put_back(state, aside, by_rank)
            if self._optimizer and "optimizer" in state:
                states.set_optimizer_state_dict(self._model, self._optimizer, state["optimizer"])
            options = states.StateDictOptions(strict=not self._partitioned())
            states.set_model_state_dict(self._model, state["model"], options=options)

    def _load_shards(self, file: Path) -> None:
        def placed(storage: Any, device: str) -> Any:
            return storage if device == "cpu" else storage.cuda()  # this rank's, whichever it is

        try:
            self._shards.restore(torch.load(file, placed, weights_only=False))
        except ValueError as error:
            raise MisfitError(f"{error}. Train as it was saved, or use another folder") from None

    def _own_shards(self, folder: Path) -> Path | None:
        """The file, if this rank writes one."""
        has_one = self._shards and (self._shards.differs_by_rank or self.rank == 0)
        return folder / f"shards-{self.rank}.pt" if has_one else None

    def _partitioned(self) -> set[str]:
        """The parameters that ZeRO 3 has left empty."""
        return {name for name, x in self._changes.parameters().items() if lasting(x) is not x}

    def save(self, extras: Extras, background: bool) -> Saved | None:
        """None if it goes on in the background."""
        self.wait()
        self._serial += 1
        serial, partial = self._serial, self._nodes.partial(self._serial)
        # Asking an unused optimiser for its state makes it take an empty step.
        is_used = bool(self._optimizer and (self._optimizer.state or extras.position["steps"]))
        state = _nest_copied(self._state(is_used))
        by_rank = _by_rank.take_out(state, self.rank, self._nodes.gather) if self._group else {}
        more = {
            "position": extras.position,
            "changes": self._changes.capture(),
            "by_rank": by_rank,
            "parts": extras.parts,
            "others": {name: x for name, x in extras.others.items() if _recutting.shards_in(x)},
        }
        facts = self._facts(extras, by_rank)
        try:
            partial.mkdir(exist_ok=True)
            torch.save({**(extras.own or {}), _STORAGE: more}, partial / f"random-{self.rank}.pt")
            if self.rank == 0:
                torch.save(extras.others, partial / "others.pt")
            if file := self._own_shards(partial):
                torch.save(self._shards.capture(), file)
        except (OSError, RuntimeError) as error:
            raise self._cannot_save(serial, error) from None
        if not background:
            return self._write(state, facts, serial)
        self._writing = self._writer.submit(self._write, _copied(state), facts, serial)
        return None

    def _facts(self, extras: Extras, by_rank: dict[_by_rank.Key, Any]) -> dict[str, Any]:
        ignored = getattr(unwrap(self._model), "_ddp_params_and_buffers_to_ignore", ())
        bound = _by_rank.binding(by_rank, {*self._changes.parameters(), *ignored})
        if self._shards and self._shards.differs_by_rank:
            bound = ["the optimiser's state"]
        findings = self._nodes.gather((self._changes.are_finite(), bound[:1]))
        facts = {"format": _checksums.FORMAT, "world_size": self.world}
        facts.update({name: extras.position[name] for name in _COUNTERS})
        optional = {
            "differs_by_rank": next((name for _, names in findings for name in names), None),
            "origin": json.loads(json.dumps(extras.origin)),  # a copy, for a save in the background
        }
        return {
            **facts,
            "finite": all(is_finite for is_finite, _ in findings),
            **{name: value for name, value in optional.items() if value is not None},
        }

    def poll(self) -> Saved | None:
        """A save in the background that has just ended. Raises if it has failed."""
        return self.wait() if self._writing and self._writing.done() else None

    def wait(self) -> Saved | None:
        writing, self._writing = self._writing, None
        return writing.result() if writing else None

    def _wait_at_exit(self) -> None:
        """An exception in an exit handler would leave the exit status at 0."""
        try:
            self.wait()
        except RuntimeError as error:
            print(f"RuntimeError: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)

    def _write(self, state: dict[str, Any], facts: dict[str, Any], serial: int) -> Saved:
        partial = self._nodes.partial(serial)
        try:
            self._call(_dcp.save, state, partial)
            mine = [*partial.glob(f"__{self.rank}_*.distcp"), partial / f"random-{self.rank}.pt"]
            mine += filter(None, [self._own_shards(partial)])
            if self.rank == 0:
                mine += [partial / ".metadata", partial / "others.pt"]
            by_rank = self._nodes.gather(_checksums.of_files(mine))
            self._nodes.collect(mine, partial)
            if self.rank == 0:
                checksums = {name: x for files in by_rank for name, x in files.items()}
                _checksums.write_facts(partial, {**facts, **self._folder.origin()}, checksums)
                self._folder.commit(serial)
        except (OSError, _RankError) as error:
            raise self._cannot_save(serial, error) from None
        if self._group:
            dist.barrier(self._group)  # nobody may exit, or go on, before it has its name
        return Saved(serial, facts["steps"], facts["finite"])

    def _cannot_save(self, serial: int, error: Exception) -> RuntimeError:
        """torch reports a full disk as an unexpected position in its file."""
        folder = self._folder.path
        disk = next(path for path in (folder, *folder.parents) if os.path.ismount(path))
        free = shutil.disk_usage(folder if folder.exists() else disk).free
        return RuntimeError(
            f"cannot save the checkpoint {self._folder.whole(serial)}: the disk at {disk} has "
            f"{free / (1 << 20):.1f} MiB free, and the write failed with: {error}"
        )

    def _call(self, function: Any, state: dict[str, Any], path: Path, alone: bool = False) -> None:
        group = None if alone else self._group
        if group is None:
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            function(state, checkpoint_id=path, process_group=group, no_dist=not group)
        except _dcp.CheckpointException as error:  # a BaseException, holding each rank's error
            raise _RankError(next(iter(error.failures.values()))[0]) from None

    def _state(self, with_optimizer: bool) -> dict[str, Any]:
        state: dict[str, Any] = {"model": states.get_model_state_dict(self._model)}
        for name in self._partitioned():
            state["model"].pop(name, None)
        if self._optimizer and with_optimizer:
            state["optimizer"] = states.get_optimizer_state_dict(self._model, self._optimizer)
        return state


class _RankError(Exception):
    """The first of the errors that the ranks have met in torch's save or load."""


def _nest_copied(value: Any) -> Any:
    """torch hands out the optimiser's own dicts, from which nothing may be removed."""
    if isinstance(value, dict):
        return {key: _nest_copied(item) for key, item in value.items()}
    return [_nest_copied(item) for item in value] if type(value) is list else value


def _copied(value: Any) -> Any:
    """To the CPU, so that training cannot change it while it is written."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value
