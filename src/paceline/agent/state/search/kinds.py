"""Which objects may hold a training's state, and which belong to the process, as a file does."""

from __future__ import annotations

import dis
import functools
import gc
import io
import pickle
import random
import re
import signal
import sys
import time
from collections import UserDict, UserList, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import CodeType, SimpleNamespace
from typing import Any, Callable, Protocol

from ..identity import is_the_scripts

SCALARS = frozenset({bool, int, float, complex, str, bytes, type(None)})
HOOKS = ("._forward_pre_hooks", "._forward_hooks", "._backward_hooks")
CONTAINERS = (dict, list, tuple, set, frozenset, deque)

_SERVICES = frozenset(
    [
        "_io",
        "_thread",
        "accelerate",
        "aim",
        "asyncio",
        "clearml",
        "comet_ml",
        "concurrent",
        "datasets",
        "deepspeed",
        "http",
        "logging",
        "mlflow",
        "multiprocess",
        "multiprocessing",
        "neptune",
        "pandas",
        "pyarrow",
        "queue",
        "rich",
        "socket",
        "subprocess",
        "tensorboard",
        "tensorboardX",
        "threading",
        "tqdm",
        "wandb",
    ]
)
_CLOCK_NAMES = re.compile("(?i)time|start|began|begin|last|deadline|clock|^_?(t|t0|t1|tic|now)$")
_YEAR = 3e7


class Leaves(Protocol):
    """What the search must know of a library of arrays."""

    def is_array(self, value: object) -> bool: ...

    def watch(self, arrays: Sequence[Any]) -> Watch: ...

    def views_of(self, arrays: Mapping[str, Any]) -> Callable[[Any], str | None]:
        """For the moment: a function that names which of them another array is a mere view of."""

    def share(self, array: Any, other: Any) -> None:
        """Make it such a view again."""

    def store(self, array: Any, frozen: bool) -> Any:
        """What a snapshot holds of it. None if it cannot be copied."""

    def load(self, stored: Any, present: object) -> Any: ...

    def put_back(self, array: Any, stored: Any) -> None: ...

    def is_stateful(self, value: object) -> bool:
        """Whether it is one of the library's own classes that hold state."""

    def is_data(self, value: object) -> bool:
        """Whether it is a loader or a data set, which the script makes again."""

    def skipped(self, value: object) -> Collection[str]:
        """The attributes that are the library's own business."""


class Watch(Protocol):
    def changed(self) -> Collection[int]:
        """The numbers of the arrays that have ever been seen to change."""

    def mark(self, number: int) -> None: ...


@functools.cache
def is_own(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or (isinstance(file, str) and is_the_scripts(file))


def _is_a_service(kind: type) -> bool:
    names = {base.__name__ for base in kind.__mro__}
    if "DeepSpeedEngine" in names:  # it may hold a second model, as a reference
        return False
    is_a_display = not names.isdisjoint(("Logger", "ProgressBar", "SummaryWriter", "Profiler"))
    is_a_display = is_a_display and not is_own(kind.__mro__[-2].__module__)
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    return is_a_display or issubclass(kind, io.IOBase) or not _SERVICES.isdisjoint(packages)


is_a_service: Callable[[type], bool] = functools.cache(_is_a_service)


def may_hold_state(value: object, leaves: Leaves, known_packages: Collection[str]) -> bool:
    """Another library's object must look the part, since to restore a client would break it."""
    kind = type(value)
    if is_a_service(kind) or not (hasattr(value, "__dict__") or hasattr(kind, "__slots__")):
        return False
    if is_own(kind.__module__) or leaves.is_stateful(value) or hasattr(kind, "state_dict"):
        return True
    if kind.__name__ == "Namespace" or isinstance(value, (SimpleNamespace, UserDict, UserList)):
        return True
    if str(kind.__module__).partition(".")[0] in known_packages:
        return True
    for held in list(getattr(value, "__dict__", {}).values()):
        if type(held) in (list, tuple, dict) and held:
            held = next(iter(held.values() if isinstance(held, dict) else held))
        if leaves.is_array(held) or is_numpys(held) or is_a_generator(held):
            return True
    return False


def slots(kind: type) -> list[str]:
    found = []
    for base in kind.__mro__:
        names = vars(base).get("__slots__", ())
        found += [names] if isinstance(names, str) else list(names)
    return [name for name in found if not name.startswith("__")]


def is_numpys(value: object) -> bool:
    return type(value).__name__ == "ndarray" and not value.dtype.hasobject  # type: ignore[attr-defined]


def is_a_generator(value: object) -> bool:
    """Of random numbers."""
    kind = type(value)
    if kind.__name__ in ("Generator", "RandomState"):
        return kind.__module__.startswith(("numpy", "torch"))
    return issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom)


def generator_state(generator: Any) -> bytes:
    if hasattr(generator, "bit_generator"):
        return pickle.dumps(generator.bit_generator.state)
    state = (getattr(generator, "getstate", None) or generator.get_state)()
    return bytes(state.tolist()) if hasattr(state, "tolist") else pickle.dumps(state)


def set_generator_state(generator: Any, state: bytes) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = pickle.loads(state)
    elif hasattr(generator, "initial_seed"):
        generator.set_state(generator.get_state().new_tensor(list(state)))
    else:
        (getattr(generator, "setstate", None) or generator.set_state)(pickle.loads(state))


def is_an_iterator(value: object) -> bool:
    """One whose place is hidden. An object of the script's own shows it in its attributes."""
    kind = type(value)
    return hasattr(kind, "__next__") and not (is_a_service(kind) or is_own(kind.__module__))


def is_over_a_sequence(iterator: object) -> bool:
    """Such a one can say where it is, and be sent there."""
    return type(iterator).__module__ == "builtins" and hasattr(iterator, "__setstate__")


def place_of(iterator: Any, depth: int = 4) -> object:
    """Something that changes as it advances."""
    if hasattr(iterator, "__length_hint__"):
        return iterator.__length_hint__()
    if hasattr(iterator, "_num_yielded") or type(iterator).__name__ == "count":
        return getattr(iterator, "_num_yielded", None) or repr(iterator)
    frame = getattr(iterator, "gi_frame", None)
    held = [*gc.get_referents(iterator), *getattr(iterator, "__dict__", {}).values()]
    held += [x for group in held if type(group) is tuple for x in group[:8]]
    inner = [place_of(x, depth - 1) for x in held if depth and is_an_iterator(x)]
    return frame and frame.f_lasti, inner, [x for x in held if type(x) in (int, float)]


def is_a_clock_reading(name: object, value: object) -> bool:
    """A time limit that was restored would end the next run at once."""
    if type(value) not in (int, float):
        return False
    assert isinstance(value, (int, float))
    is_named_so = isinstance(name, str) and bool(_CLOCK_NAMES.search(name))
    if abs(value - time.time()) < _YEAR:
        return is_named_so or not float(value).is_integer()
    now = time.monotonic()
    return is_named_so and type(value) is float and _STARTED - 600 < value <= now and value > 10


_STARTED = time.monotonic()


def set_by_signals() -> set[object]:
    """The names in the script's signal handlers. A flag that says "stop" must not be restored."""
    names: set[object] = set()
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU"):
        handler: Any = signal.getsignal(getattr(signal, name))
        handler = getattr(handler, "_earlier", None) or handler  # behind that of `Checkpoint`
        for each in getattr(handler, "signal_handlers", None) or [handler]:  # and Lightning's
            each = getattr(each, "func", each)
            code = getattr(each, "__code__", None) or getattr(type(each).__call__, "__code__", None)
            if code:
                names.update(_names_stored(code))
    return names


@functools.cache
def _names_stored(code: CodeType) -> tuple[object, ...]:
    def names() -> Iterator[object]:
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF"):
                yield instruction.argval
        for constant in code.co_consts:  # a key of a dict, or the names of keyword arguments
            yield from constant if isinstance(constant, tuple) else [constant]

    return tuple(names())
