from __future__ import annotations

import json
import os
import random
import sys
import time
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as states

from paceline.train._agreement import NOTHING, SAVE, SAVE_AND_STOP, Agreement, StopRequest
from paceline.train._folder import Folder
from paceline.train._position import Batches, Position

_FORMAT = 1
_STOPPED = 143
_DEFAULT_INTERVAL = 300.0

_dcp: Any = dcp  # its functions are not exported in a way that type checkers accept


class Checkpoint:
    """Saves training and resumes it, at any world size.

    Make it on every rank, after the process group and the model; that resumes from the newest
    checkpoint, if there is one. Call `step` on every rank after each optimiser step.

    Args:
        model: A module, plain or wrapped for DDP or FSDP.
        optimizer: The model's optimiser.
        folder: One that all ranks share. Default: `checkpoints` in `$PACELINE_OUTPUT_DIR`, or
            else in the current folder.
        every: Save after this many steps. Default: every five minutes.
        keep: How many checkpoints to keep.
        background: Write those saves while training goes on.
        others: Anything else with `state_dict` and `load_state_dict`, such as a scheduler. Rank
            0's state is taken for all.
    """

    def __init__(
        self,
        *,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        folder: str | os.PathLike[str] | None = None,
        every: int | None = None,
        keep: int = 3,
        background: bool = False,
        **others: Any,
    ) -> None:
        if keep < 1 or (every is not None and every < 1):
            raise ValueError("keep and every must be 1 or more")
        for name, other in others.items():
            if not (hasattr(other, "state_dict") and hasattr(other, "load_state_dict")):
                raise TypeError(f"{name}= is no option, and has no state_dict and load_state_dict")
        if folder is None:
            folder = Path(os.environ.get("PACELINE_OUTPUT_DIR", ""), "checkpoints")
        self._model, self._optimizer, self._others = model, optimizer, others
        self._folder = Folder(Path(folder).absolute(), keep)
        self._every, self._background = every, background
        self._rank, self._world = 0, 1
        if dist.is_available() and dist.is_initialized():
            self._rank, self._world = dist.get_rank(), dist.get_world_size()
        # Groups of our own: these collectives run beside the script's, and on the CPU.
        self._group, votes = (
            dist.new_group(backend="gloo") if self._world > 1 else None for _ in range(2)
        )
        self._agreement = Agreement(votes)
        self._position = Position()
        self._batches: Batches | None = None
        self._writer = ThreadPoolExecutor(1, "paceline-checkpoint")
        self._writing: Future[None] | None = None
        self._serial = self._find_newest()
        self.resumed = self._serial > 0
        """Whether a checkpoint was loaded."""
        if self.resumed:
            self._load(self._folder.whole(self._serial))
        self._saved_at = time.monotonic()
        self._stop = StopRequest()

    @property
    def steps(self) -> int:
        """Calls of `step` so far, over all attempts."""
        return self._position.steps

    @property
    def epoch(self) -> int:
        """How many times `batches` has been gone through."""
        return self._position.epoch

    def batches(self, size: int, batch_size: int, *, seed: int | None = 0) -> Batches:
        """Lists of indices for this rank, from where the epoch stands to its end.

        Iterate it once for each epoch, or make it a DataLoader's `batch_sampler`. `batch_size`
        counts all ranks together, so the batches are the same at any world size. With
        `seed=None`, the samples are not shuffled.
        """
        self._batches = Batches(self._position, size, batch_size, seed, (self._rank, self._world))
        return self._batches

    def step(self, batches: int = 1) -> None:
        """Count one optimiser step over this many batches, and save if that is due.

        After a SIGTERM to any rank, all ranks save at one step and raise `SystemExit(143)`.
        """
        self._position.steps += 1
        if self._batches is not None:
            self._batches.advance(batches)
        overdue = self._every is None and time.monotonic() - self._saved_at > _DEFAULT_INTERVAL
        wish = SAVE_AND_STOP if self._stop.received else SAVE if overdue else NOTHING
        decision = self._agreement.vote(wish)
        if decision == SAVE_AND_STOP:
            self.save()
            sys.exit(_STOPPED)
        if decision == SAVE or (self._every and self.steps % self._every == 0):
            self._save(self._background)

    def save(self) -> None:
        """Save now, on every rank. It returns when this and any earlier save are on disk."""
        self._save(background=False)

    def _save(self, background: bool) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
        self._serial += 1
        serial, partial = self._serial, self._folder.partial(self._serial)
        partial.mkdir(exist_ok=True)
        torch.save(_random_state(), partial / f"random-{self._rank}.pt")
        if self._rank == 0:
            others = {name: other.state_dict() for name, other in self._others.items()}
            torch.save(others, partial / "others.pt")
            facts = {"format": _FORMAT, "world_size": self._world, **vars(self._position)}
            (partial / "paceline.json").write_text(json.dumps(facts))
        state = self._state(for_loading=False)
        if background:
            self._writing = self._writer.submit(self._write, _snapshot(state), serial)
        else:
            self._write(state, serial)
        self._saved_at = time.monotonic()

    def _write(self, state: dict[str, Any], serial: int) -> None:
        self._call(_dcp.save, state, self._folder.partial(serial))
        if self._rank == 0:
            self._folder.commit(serial)
        if self._group:
            dist.barrier(self._group)  # nobody may exit, or go on, before it has its name

    def _call(self, function: Any, state: dict[str, Any], path: Path) -> None:
        if self._group is None:
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            function(state, checkpoint_id=path, process_group=self._group, no_dist=not self._group)
        except _dcp.CheckpointException as error:  # a BaseException, holding each rank's error
            cause = next(iter(error.failures.values()))[0]
            raise RuntimeError(
                f"cannot {function.__name__} the checkpoint {path}: {cause}"
            ) from None

    def _state(self, for_loading: bool) -> dict[str, Any]:
        state: dict[str, Any] = {"model": states.get_model_state_dict(self._model)}
        # Asking an unused optimiser for its state makes it take an empty step.
        if self._optimizer and (for_loading or self._optimizer.state or self.steps):
            state["optimizer"] = states.get_optimizer_state_dict(self._model, self._optimizer)
        return state

    def _find_newest(self) -> int:
        """Rank 0 decides, and every rank must see its folder."""
        found = [(0, "")]
        if self._rank == 0:
            self._folder.tidy()
            marker = f".partial-{os.urandom(4).hex()}"
            (self._folder.path / marker).mkdir()
            found = [(max(self._folder.serials(), default=0), marker)]
        if self._group:
            dist.broadcast_object_list(found, 0, self._group)
        serial, marker = found[0]
        if not _appears(self._folder.path / marker):
            raise RuntimeError(
                f"rank {self._rank} does not share {self._folder.path} with rank 0. Give a folder "
                "on a shared disk with --output-dir or Checkpoint(folder=...)"
            )
        if self._group:
            dist.barrier(self._group)
        if self._rank == 0:
            (self._folder.path / marker).rmdir()
        return serial

    def _load(self, path: Path) -> None:
        try:
            facts = json.loads((path / "paceline.json").read_text())
        except (OSError, ValueError) as error:
            raise RuntimeError(
                f"{path} is damaged ({error}). Move it away to use the one before"
            ) from None
        if facts["format"] > _FORMAT:
            raise RuntimeError(f"{path} was written by a later release. Upgrade Paceline")
        stored = _dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        has_optimizer = any(key.startswith("optimizer.") for key in stored)
        state = self._state(for_loading=has_optimizer)
        if "optimizer" in state:
            # A parameter that never had a gradient has no state to load.
            stateful = {key.rpartition(".")[0] for key in stored}
            known = state["optimizer"].get("state", {})
            unused = [name for name in known if f"optimizer.state.{name}" not in stateful]
            for name in unused:
                known[name] = {}
        self._call(_dcp.load, state, path)
        states.set_model_state_dict(self._model, state["model"])
        if self._optimizer and "optimizer" in state:
            states.set_optimizer_state_dict(self._model, self._optimizer, state["optimizer"])
        # The checkpoint is the user's own, and DCP's metadata is a pickle in any case.
        others = torch.load(path / "others.pt", map_location="cpu", weights_only=False)
        for name, other in self._others.items():
            if name not in others:
                raise RuntimeError(f"{path} holds no {name!r}. Use another folder, or drop it")
            other.load_state_dict(others[name])
        vars(self._position).update({name: facts[name] for name in vars(self._position)})
        if facts["world_size"] == self._world:
            _set_random_state(torch.load(path / f"random-{self._rank}.pt", weights_only=False))


def _appears(path: Path) -> bool:
    """A network file system shows another machine's new entry after a moment."""
    deadline = time.monotonic() + 5
    while not (path.parent.is_dir() and path.name in os.listdir(path.parent)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def _snapshot(value: Any) -> Any:
    """A copy on the CPU, which training cannot change while it is written."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: _snapshot(item) for key, item in value.items()}
    return [_snapshot(item) for item in value] if isinstance(value, list) else value


def _random_state() -> dict[str, Any]:
    numpy: Any = sys.modules.get("numpy")
    return {
        "python": random.getstate(),
        "numpy": numpy and numpy.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,  # type: ignore[no-untyped-call]
    }


def _set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if state["numpy"] and "numpy" in sys.modules:
        sys.modules["numpy"].random.set_state(state["numpy"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
