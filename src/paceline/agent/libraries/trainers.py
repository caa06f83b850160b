"""What `--resume` does alike for Hugging Face's `Trainer` and for Lightning's."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any, Callable, NamedTuple

from ..formats.worker_messages import NoteForUser
from ..state.interface import Link
from ..state.store import files as snapshot_files
from .finding import Found
from .own_checkpoints import OwnCheckpoint, OwnCheckpoints
from .series import Series
from .torch import ranks
from .torch.state import Shapes

_LIBRARIES = ("transformers.", "trl.", "lightning.", "pytorch_lightning.", "_paceline.")


class Origin(NamedTuple):
    """What a training goes on from. With neither, it is what the script itself has asked for."""

    snapshot: Found | None = None
    checkpoint: OwnCheckpoint | None = None


def open_series(link: Link, shapes: Shapes, trainers_world: int) -> Series | None:
    if trainers_world == link.world_size == ranks.world_size():
        return Series(link, os.path.join(link.output_dir, snapshot_files.FOLDER), shapes)
    link.new_series()
    link.tell(
        NoteForUser(
            f"--resume leaves this trainer alone, since its ranks ({trainers_world}) are not "
            f"Paceline's workers ({link.world_size})"
        )
    )
    return None


def choose_origin(series: Series, checkpoints: OwnCheckpoints, asked_for: int) -> Origin:
    """`asked_for`: the step of a checkpoint that the script has itself passed, or 0."""
    own = checkpoints.newest()
    if own and own.step <= asked_for:
        own = None
    newest = own.step if own else asked_for
    # Only a snapshot resumes exactly, which is worth the steps of one interval.
    snapshot = series.find(lambda header: header.step + header.interval >= newest)
    return Origin(snapshot=snapshot) if snapshot else Origin(checkpoint=own)


def forgetful(callbacks: Iterable[Any], keeps_its_state: Callable[[Any], bool]) -> Iterator[str]:
    """A limit, if callbacks of the script's own hold something that no checkpoint would."""
    names = [
        type(callback).__name__
        for callback in callbacks
        if not type(callback).__module__.startswith(_LIBRARIES)
        and getattr(callback, "__dict__", None)
        and not keeps_its_state(callback)
    ]
    if names:
        yield f"a restart does not restore the attributes of {', '.join(names)}"


@contextlib.contextmanager
def replaced(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """For a while, one object's method goes through `wrapper`, which gets the real one first."""
    earlier = vars(owner).get(name)
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))
    try:
        yield
    finally:
        if earlier is None:
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)
