"""`--framework auto`: reads the script and the user's own modules, without running them."""

from __future__ import annotations

import ast
import os
import re
import shutil
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from paceline.agent.frameworks.catalogue import REMEDIES
from paceline.agent.frameworks.jax import PREEMPTION_SERVICE as _PREEMPTION
from paceline.job.spec import Job

_MOST_FILES = 300
_SIZE_LIMIT = 2 << 20
INSTALLED = (sys.prefix + "/lib", sys.base_prefix + "/lib")
_NEEDS = {"jax": "jax", "tensorflow": "tensorflow", "horovod": "horovod"}

# Each gives its workers what those after it do, or is more telling as an import: a JAX script
# may load its data with torch, and a torch script write its summaries with TensorFlow.
_BY_PACKAGE = {
    "mpi4py": "mpi",
    "libmpi": "mpi",
    "horovod": "horovod",
    "jax": "jax",
    "flax": "jax",
    "torch": "torch",
    "accelerate": "torch",
    "deepspeed": "torch",
    "lightning": "torch",
    "pytorch_lightning": "torch",
    "tensorflow": "tensorflow",
}
_ORDER = list(dict.fromkeys(_BY_PACKAGE.values()))
# The calls that join the other ranks.
_JOINS = re.compile(
    r"horovod\.[\w.]*\binit|jax\.distributed\.initialize|mpi4py\.MPI\.[\w.]+"
    r"|tensorflow\.[\w.]*(MultiWorkerMirroredStrategy|TFConfigClusterResolver)"
    r"|torch\.distributed\.[\w.]*(init_process_group|init_device_mesh)"
    r"|accelerate\.[\w.]*(Accelerator|PartialState)|deepspeed\.(initialize|init_distributed)"
    r"|(pytorch_)?lightning\.[\w.]*(Trainer|Fabric)|transformers\.\w*Trainer"
)
_WANTS_SIGTERM_SWALLOWED = re.compile(r"orbax|reached_preemption")
_MPI_LIBRARY = re.compile(rb"libmpi(ch)?\.so")


class Choice(NamedTuple):
    framework: str
    reason: str = ""
    needs: str | None = None
    """A package that the script cannot start without."""
    variables: Mapping[str, str] = {}
    """Defaults that this script needs."""


class _Sign(NamedTuple):
    joins: bool
    firm: bool
    """Its import is made whatever the arguments are, and whatever is installed."""
    package: str
    reason: str


class _Import(NamedTuple):
    module: str
    alias: str
    meaning: str
    """What the alias stands for."""
    level: int
    firm: bool


def settle(job: Job, env: Mapping[str, str]) -> Choice:
    """`env`: as much of the workers' variables as is known here."""
    choice = Choice(job.framework, needs=None if job.no_python else _NEEDS.get(job.framework))
    if job.framework in ("auto", "jax"):
        reader = _read_all(job.command, not job.no_python, env)
        if job.framework == "auto":
            choice = _choose_framework(reader, job.command[1:])
        if choice.framework == "jax" and reader.handles_preemption:
            choice = choice._replace(variables={_PREEMPTION: env.get(_PREEMPTION, "true")})
    return choice


def syntax_error(command: Sequence[str], env: Mapping[str, str]) -> str:
    """The first in the script and its own modules, as our Python sees them. Empty if none."""
    for path, source in _read_all(command, True, env).sources.items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                compile(source, path, "exec", dont_inherit=True)
        except SyntaxError as error:
            return f"line {error.lineno} of {path.name}: {error.msg}"
        except (ValueError, RecursionError, MemoryError):
            continue
    return ""


def _read_all(command: Sequence[str], is_python: bool, env: Mapping[str, str]) -> _Reader:
    folders = [*env.get("PYTHONPATH", "").split(os.pathsep), ".", "src"]
    # What is left of our own path are the editable installs.
    folders += [path for path in sys.path[1:] if not path.startswith(INSTALLED)]
    reader = _Reader([Path(f) for f in folders if f and not f.endswith("-packages")])
    if not is_python:
        program = _read(Path(shutil.which(command[0], path=env.get("PATH")) or command[0]))
        if program.startswith(b"\x7fELF") and _MPI_LIBRARY.search(program):
            reader.signs.append(_Sign(True, True, "libmpi", f"{command[0]} is linked with MPI"))
        # A wrapper's scripts may lie in any branch of it.
        words = re.findall(r"[\w./-]+\.py\b", " ".join([*command, program.decode(errors="ignore")]))
        for word in words[:20]:
            reader.script(Path(word), firm=False)
            reader.script(Path(command[0]).parent / word.lstrip("/"), firm=False)
    elif command[0] == "-m":
        for name in (command[1], f"{command[1]}.__main__"):
            reader.module(name, reader.roots, firm=True)
    else:
        reader.script(Path(command[0]), firm=True)
    reader.run()
    return reader


def _choose_framework(reader: _Reader, arguments: Sequence[str]) -> Choice:
    def weight(sign: _Sign) -> tuple[bool, bool, int, bool]:
        framework = _BY_PACKAGE.get(sign.package, "torch")
        # As in `--horovod`, for a script that can train in either way.
        asking = rf"(?i)(--((use|with|enable)[-_])?|[\w.-]+=)?{framework}"
        asked = sign.joins and any(re.fullmatch(asking, word) for word in arguments)
        # With no launch of its own, mpi4py in a helper is no reason to leave another framework.
        joins = sign.joins and (sign.firm or asked or framework != "mpi")
        return joins, sign.firm or asked, -_ORDER.index(framework), sign.joins

    best = max(reader.signs, key=weight, default=None)
    if best is None or not (best.firm or best.joins or best.package in ("jax", "torch")):
        return Choice("torch", "no other framework was found")
    framework = _BY_PACKAGE.get(best.package, "torch")
    certain = best.firm and not reader.moves_path and best.package in REMEDIES
    needs = best.package if certain else None
    return Choice(framework, best.reason, needs)


class _Reader:
    def __init__(self, roots: list[Path]) -> None:
        self.roots = roots
        self.signs: list[_Sign] = []
        self.moves_path = self.handles_preemption = False
        self.sources: dict[Path, bytes] = {}
        """Of the files that were read whole."""
        self._queue: list[tuple[Path, bool]] = []
        self._seen: set[tuple[str, bool]] = set()

    def script(self, path: Path, firm: bool) -> None:
        self.roots.insert(0, Path(os.path.realpath(path)).parent)
        self._add(path, firm)

    def module(self, name: str, roots: Sequence[Path], firm: bool) -> bool:
        """Return whether it is the user's own."""
        parts = list(filter(None, name.split(".")))
        for root in roots:
            stems = [root.joinpath(*parts[:length]) for length in range(1, len(parts) + 1)]
            files = [f for s in stems for f in (s / "__init__.py", Path(f"{s}.py"))]
            if found := list(filter(os.path.isfile, files)):
                for file in found:
                    self._add(file, firm)
                return True
        return False

    def run(self) -> None:
        for count, (path, firm) in enumerate(self._queue):
            if count == _MOST_FILES:
                break
            self._read(path, firm)

    def _add(self, path: Path, firm: bool) -> None:
        real = os.path.realpath(path)
        if self._seen.isdisjoint([(real, firm), (real, True)]):
            self._seen.add((real, firm))
            self._queue.append((path, firm))

    def _read(self, path: Path, firm: bool) -> None:
        source = _read(path)
        if len(source) < _SIZE_LIMIT:
            self.sources[path] = source
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(source)
            imports = list(_imports(tree.body, firm))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            imports, tree = list(_imports_by_pattern(source)), ast.Module([], [])
        text = source.decode(errors="replace")
        self.moves_path |= "sys.path" in text
        self.handles_preemption |= bool(_WANTS_SIGTERM_SWALLOWED.search(text))
        aliases: dict[str, _Import] = {}
        for found in imports:
            package = found.module.partition(".")[0]
            if package == "paceline" and not found.level:
                continue  # installed as editable, it would pass for the user's, and for torch
            folders = Path(os.path.abspath(path)).parents[max(found.level - 1, 0) :][:1]
            if self.module(found.module, folders if found.level else self.roots, found.firm):
                continue
            if not found.level:
                aliases.setdefault(found.alias, found)
                if package in _BY_PACKAGE:
                    reason = f"{path.name} imports {package}"
                    self.signs.append(_Sign(False, found.firm, package, reason))
        if any(_is_telling(found.meaning) for found in aliases.values()):
            self._look_for_joins(path, tree, aliases)

    def _look_for_joins(self, path: Path, tree: ast.AST, aliases: dict[str, _Import]) -> None:
        for node in ast.walk(tree):
            used = node.func if isinstance(node, ast.Call) else node
            if isinstance(node, ast.Call | ast.Attribute):
                parts: list[str] = []
                while isinstance(used, ast.Attribute):
                    parts.insert(0, used.attr)
                    used = used.value
                if isinstance(used, ast.Name) and (found := aliases.get(used.id)):
                    name = ".".join([found.meaning, *parts])
                    if _JOINS.fullmatch(name):
                        reason = f"{path.name} uses {name}"
                        self.signs.append(_Sign(True, found.firm, name.partition(".")[0], reason))


def _is_telling(name: str) -> bool:
    return name.partition(".")[0] in (*_BY_PACKAGE, "transformers")


def _imports(body: Sequence[ast.AST], firm: bool) -> Iterator[_Import]:
    for node in body:
        if isinstance(node, ast.Import):
            for name in node.names:
                meaning = name.name if name.asname else name.name.partition(".")[0]
                yield _Import(name.name, name.asname or meaning, meaning, 0, firm)
        elif isinstance(node, ast.ImportFrom):
            for name in node.names:
                full = f"{node.module or ''}.{name.name}".lstrip(".")
                yield _Import(full, name.asname or name.name, full, node.level, firm)
        elif not isinstance(node, ast.expr):
            is_main = isinstance(node, ast.If) and "__name__" in ast.dump(node.test)
            yield from _imports(list(ast.iter_child_nodes(node)), firm and is_main)


def _imports_by_pattern(source: bytes) -> Iterator[_Import]:
    """For a file in a newer Python's syntax."""
    for name in re.findall(rb"(?m)^(?:import|from) +(\w[\w.]*)", source):
        yield _Import(name.decode(), "", "", 0, True)


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():  # a pipe would be used up
            return b""
        with path.open("rb") as file:
            return file.read(_SIZE_LIMIT)
    except OSError:
        return b""
