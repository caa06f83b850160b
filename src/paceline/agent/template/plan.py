"""A plan: the imports and variable writes that a template makes, in the script's order."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Optional, Union

from ..imports.module_origin import lineage


class Import(NamedTuple):
    module: str
    """`package:name` stands for `from package import name`, which a lazy package may load."""
    by_user: bool = False
    firm: bool = True
    """False if other arguments might lead the script past it."""
    lazy: bool = False
    """A package's `__getattr__` made it."""
    disturbed: list[str] = []  # noqa: RUF012
    """What the script has changed by then: see `process_state`."""


class Write(NamedTuple):
    name: str
    value: Optional[str]
    firm: bool = True
    """False if the value might depend on the arguments."""
    varies: bool = False
    """It differs between ranks or attempts, so the template cannot know it."""


Step = Union[Import, Write]


class UnsafeImport(NamedTuple):
    """Why a module cannot be preloaded."""

    reason: str
    """What follows the module's name in a sentence."""
    move_to: str = ""
    """Where in the script its import could be preloaded, if anywhere."""


def firm_part(steps: Sequence[Step]) -> list[Step]:
    end = next((at for at, step in enumerate(steps) if not step.firm), len(steps))
    return list(steps[:end])


def varying_names(steps: Iterable[Step]) -> set[str]:
    return {step.name for step in steps if isinstance(step, Write) and step.varies}


def without(steps: Iterable[Step], left_out: Collection[str]) -> list[Step]:
    def is_left_out(module: str) -> bool:
        return any(name in left_out for name in (module, *lineage(module.partition(":")[0])))

    return [step for step in steps if isinstance(step, Write) or not is_left_out(step.module)]


def used_by_the_script(steps: Iterable[Step]) -> set[str]:
    return {s.module.replace(":", ".") for s in steps if isinstance(s, Import) and s.by_user}
