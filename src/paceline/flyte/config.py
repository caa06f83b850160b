"""The task's config."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from paceline.api.jobs import Job
from paceline.job import kinds
from paceline.job.errors import UsageError
from paceline.job.options import COMMON, Mark, marked

T = TypeVar("T")


def _with_the_options(config: type[T]) -> type[T]:
    """Most default to None, since a job treats an option that was given unlike its default."""
    for name, option in marked(Mark.FLYTE).items():
        config.__annotations__[name] = "Any"
        is_shown = option.heading == COMMON or option.kind is kinds.SWITCH
        setattr(config, name, option.default if is_shown else None)
    return config


@dataclass(frozen=True, kw_only=True)
@_with_the_options
class Distributed:
    """The fields are options of `paceline run`. Image and resources are the task's own."""

    if TYPE_CHECKING:

        def __init__(self, **options: Any) -> None: ...

    def __post_init__(self) -> None:
        if "://" in (self._job()._spec.output_dir or ""):
            remedy = "Give the path of a volume that the task's pod_template mounts."
            raise UsageError("a Flyte task writes to a folder.", "output_dir", remedy)

    def _job(self) -> Job:
        return Job(["task"], **self._options())

    def _options(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}
