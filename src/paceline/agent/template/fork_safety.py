"""The state of the template's process that a fork would lose or share, and who changed it."""

from __future__ import annotations

import _random
import contextlib
import functools
import mmap
import os
import posix
import random
import signal
import sys
import threading
from typing import Any

from ..imports.module_origin import INSTALLED, ModuleOrigins, namespace, top_level
from ..system import processes
from .journal import CALL, ImportJournal

_HARMLESS_THREADS = ("jemalloc_bg_thd",)  # pyarrow's allocator, which handles forks
# rich numbers its hyperlinks, and scikit-learn imports it. JAX jitters its retries.
_HARMLESS_DRAWS = {"random": "rich", "numpy.random": "jax"}
_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri", "/dev/accel")
# Their native code reads the rank when a process group is made, not when it is loaded.
_LATE_RANK_READERS = ("torch", "jaxlib", "tensorflow", "horovod", "nvidia", "triton")
_BAD_FORK = 17
_getstate = random.getstate  # before it is watched


def _numpy_state(generator: Any) -> object:
    _, words, *rest = generator.get_state()
    return words.tobytes(), rest


def _random_states() -> dict[str, object]:
    states: dict[str, object] = {"random": _getstate()}
    numpy_generator: Any = namespace(sys.modules.get("numpy.random.mtrand")).get("_rand")
    if numpy_generator:
        states["numpy.random"] = _numpy_state(numpy_generator)
    torch: Any = sys.modules.get("torch")
    if torch and not getattr(torch.__spec__, "_initializing", False):
        with contextlib.suppress(AttributeError):  # some other package of that name
            states["torch's generator"] = hash(
                tuple(torch.get_rng_state().view(torch.int64).tolist())
            )
    return states


def _settings() -> dict[str, object]:
    root: Any = namespace(sys.modules.get("logging")).get("root")
    umask = os.umask(0o077)
    os.umask(umask)
    return {
        "changes the folder": posix.stat(".")[1:3],
        "changes the umask": umask,
        "replaces sys.stdout or sys.stderr": (id(sys.stdout), id(sys.stderr)),
        "replaces sys.excepthook": id(sys.excepthook),
        "configures the root logger": (len(root.handlers), root.level) if root else (0, 30),
        "starts a timer": signal.getitimer(signal.ITIMER_REAL) != (0, 0),
    }


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _open_files() -> list[str]:
    listed = os.listdir("/proc/self/fd")
    # The listing shows its own descriptor, which is the lowest free one again by now.
    free = os.open("/", os.O_RDONLY)
    os.close(free)
    return [fd for fd in listed if fd != str(free)]


def _pages_of_code_or_shared() -> int:
    """All that the process has mapped, less its private data."""
    with open("/proc/self/statm") as file:
        sizes = file.read().split()
    return int(sizes[0]) - int(sizes[5])


class ForkSafetyCheck:
    def __init__(self, journal: ImportJournal, origins: ModuleOrigins) -> None:
        self._journal = journal
        self._origins = origins
        self._random = _random_states()
        self._settings = _settings()
        # For each open file, thread, child or shared mapping: the module under which it appeared.
        self._owners: dict[tuple[str, str], str] = {}
        self._libraries: set[str] = set()
        self._shared: dict[str, str] = {}
        self._mapped_pages = 0
        self.sample()
        self.sample_maps()

    def sample(self, module: str = "") -> None:
        """Charge the module with whatever changed since the last sample."""
        journal = self._journal
        states, settings = _random_states(), _settings()
        for name, state in self._random.items():
            if states.get(name, state) != state and not self._redo_draws(module, name, state):
                journal.mark_unsafe(f"draws from or seeds {name} at import", module)
        for change, value in self._settings.items():
            if settings[change] != value:
                journal.mark_unsafe(f"{change} at import", module)
        self._random, self._settings = states, settings
        held = [("thread", tid) for tid in os.listdir("/proc/self/task")]
        held += [("file", fd) for fd in _open_files()]
        if _has_children():
            held += [("child", str(pid)) for pid in processes.children(_own_pid())]
        self._owners = {item: self._owners.get(item, module) for item in held}

    def _redo_draws(self, module: str, generator: str, before: Any) -> bool:
        """Where the numbers do not matter, a worker need only advance its generator as far."""
        if _HARMLESS_DRAWS.get(generator) != top_level(module):
            return False
        if generator == "numpy.random":
            return self._redo_numpy_draws(before)
        after = _getstate()
        bits = (after[1][-1] - before[1][-1]) % 624 * 32
        trial = _random.Random(0)  # the native class, which no stand-in watches
        trial.setstate(before[1])
        trial.getrandbits(bits)
        self._journal.add(CALL, functools.partial(random.getrandbits, bits))
        return bool(trial.getstate() == after[1])

    def _redo_numpy_draws(self, before: Any) -> bool:
        generator: Any = vars(sys.modules["numpy.random.mtrand"])["_rand"]
        after = _numpy_state(generator)
        size = (generator.get_state()[2] - before[1][0]) % 624 * 4
        generator.set_state(("MT19937", memoryview(before[0]).cast("I").tolist(), *before[1]))
        generator.bytes(size)
        self._journal.add(CALL, functools.partial(generator.bytes, size))
        return _numpy_state(generator) == after

    def sample_maps(self) -> bool:
        """Return whether an installed package's native code has been loaded since last time."""
        # The whole list takes 5 ms to read, and transformers alone can make 400 steps.
        pages_before, self._mapped_pages = self._mapped_pages, _pages_of_code_or_shared()
        if self._mapped_pages == pages_before:
            return False
        with open("/proc/self/maps") as file:
            rows = [line.split(None, 5) for line in file.read().splitlines()]
        shared = (row[0] for row in rows if row[1] == "rw-s")
        self._shared = {span: self._shared.get(span, self._journal.current) for span in shared}
        new = {row[5] for row in rows if row[1] == "r-xp" and row[5:]} - self._libraries
        self._libraries |= new
        installed = [path for path in new if self._origins.of_file(path) == INSTALLED]
        for path in installed:
            if _may_read_the_rank(path):
                name = os.path.basename(path)
                self._journal.mark_unsafe(f"loads {name}, whose native code may read the rank")
        return bool(installed)

    def judge(self) -> str | None:
        """Blame the owners of what is still held. Return why no fork is safe, if none is."""
        python_threads = {str(thread.native_id) for thread in threading.enumerate()}
        bad_fork = False
        if _cuda_build() or sum(kind == "thread" for kind, _ in self._owners) > 1:
            bad_fork = _trial_fork()  # OpenBLAS stops its threads at a fork, and starts them anew
        self.sample()
        for (kind, item), owner in self._owners.items():
            reason = None
            if kind == "file":
                path = os.readlink(f"/proc/self/fd/{item}")
                verb = "opens the device" if path.startswith(_DEVICES) else "leaves open"
                reason = f"{verb} {path} at import"
            elif kind == "child":
                reason = "leaves a process running at import"
            elif item in python_threads or _is_lasting(item):
                reason = "leaves a thread running at import"
            if owner and reason:
                self._journal.mark_unsafe(reason, owner)
        for owner in filter(None, self._shared.values()):
            self._journal.mark_unsafe("maps shared memory at import", owner)
        return "an import initialised CUDA, which does not survive a fork" if bad_fork else None


def _own_pid() -> int:
    return int(os.readlink("/proc/self"))  # the tracer would take os.getpid for the module's call


def _is_lasting(thread: str) -> bool:
    try:
        with open(f"/proc/self/task/{thread}/stat") as file:
            name, _, rest = file.read().partition("(")[2].rpartition(")")
    except OSError:
        return False
    exiting = int(rest.split()[6]) & 0x4  # a joined thread can linger in /proc for a moment
    return name not in _HARMLESS_THREADS and not exiting


def _may_read_the_rank(library: str) -> bool:
    """C's getenv cannot be watched, but a library that calls it holds the name as text."""
    package = top_level(library.rpartition("-packages/")[2].partition("/")[0])
    if package in _LATE_RANK_READERS:
        return False
    try:
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
            if code.find(b"getenv\0", 0, 4 << 20) < 0:  # the symbol table comes early
                return False
            names = (b"\0RANK\0", b"LOCAL_RANK\0", b"\0WORLD_SIZE\0")
            return any(code.find(name) >= 0 for name in names)
    except (OSError, ValueError):
        return False


def _cuda_build() -> bool:
    version = namespace(sys.modules.get("torch.version"))
    return bool(version.get("cuda") or version.get("hip"))


def _trial_fork() -> bool:
    pid = os.fork()
    if not pid:
        in_bad_fork: Any = namespace(sys.modules.get("torch.cuda")).get("_is_in_bad_fork")
        os._exit(_BAD_FORK if in_bad_fork and in_bad_fork() else 0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == _BAD_FORK
