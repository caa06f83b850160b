"""Reads the user's source, without running it, for what is safe to do in its stead."""

from __future__ import annotations

import ast
import hashlib
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from ..runner.places import top_level
from .plan import Import, Step, Write

_SIZE_LIMIT = 2 << 20
_TOUCHES_PROCESS = re.compile(r"environ|putenv|unsetenv|sys\.path|addsitedir|dotenv")
# Calls that may stand between imports, since a worker redoes or checks all that they affect.
_HARMLESS = re.compile(
    r"print|(warnings\.)?(filterwarnings|simplefilter)|(logging\.)?(getLogger|basicConfig)"
)
# What a call to these changes is checked in detail, or bears on no import.
_FOLLOWED = {"atexit", "dotenv", "gc", "json", "logging", "os", "pathlib", "pprint", "random"}
_FOLLOWED |= {"shutil", "signal", "site", "subprocess", "sys", "time", "warnings"}
_NO_BEARING = re.compile(
    r"seed|init_process_group|set_device|barrier|all_reduce|broadcast|verbosity|precision|save$"
)


class Source(NamedTuple):
    steps: list[Step]
    """What the file begins with, up to the first statement that could affect an import."""
    prologue: int
    """The last line of that part."""
    stop: str
    """Why it ends, if imports follow."""
    literals: list[tuple[str, str]]
    """Variables that the top level always sets to a literal."""
    always: frozenset[int]
    """The lines of imports that run whatever the arguments are."""
    sometimes: frozenset[int]
    """The lines that stand under a condition."""
    calls: list[tuple[int, str, bool]]
    """Calls into a package that are made for their effect: line, package, at the top level."""
    reads_input: bool
    digest: str
    """Of all that bears on imports, so that other edits cost no warm start."""


UNREADABLE = Source([], 0, "", [], frozenset(), frozenset(), [], False, "")


def read(path: str) -> Source:
    try:
        with open(path, "rb") as file:
            text = file.read(_SIZE_LIMIT + 1)
        if len(text) > _SIZE_LIMIT:
            return UNREADABLE._replace(digest=hashlib.sha256(text).hexdigest())
    except OSError:
        return UNREADABLE
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _analyse(ast.parse(text), text.decode(errors="replace"))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        # Perhaps a newer Python's syntax. The workers will tell us what they import.
        return UNREADABLE._replace(digest=hashlib.sha256(text).hexdigest())


def _analyse(tree: ast.Module, text: str) -> Source:
    lines = text.split("\n")
    body = [inner for statement in tree.body for inner in _unwrap(statement)]
    imports = [s for s in body if isinstance(s, (ast.Import, ast.ImportFrom))]
    last_import = imports[-1].lineno if imports else 0

    steps: list[Step] = []
    prologue, stop = 0, ""
    for statement in body:
        if statement.lineno > last_import:
            break
        found = _steps(statement)
        if found is None:
            stop = f"line {statement.lineno} may affect the imports after it"
            break
        steps += found
        prologue = statement.end_lineno or statement.lineno
    if not stop and _will_load_dynamo(steps, "\n".join(lines[prologue:])):
        steps.append(Import("torch._dynamo"))

    relevant = [
        ast.dump(node) for node in ast.walk(tree) if isinstance(node, (ast.Import, ast.ImportFrom))
    ]
    relevant += [line.strip() for line in lines if _TOUCHES_PROCESS.search(line)]
    relevant += [ast.dump(s) for s in body if s.lineno <= last_import and not _is_inert(s)]
    calls = _calls_for_effect(tree)
    relevant += sorted({package for _, package, _ in calls})
    return Source(
        steps,
        prologue,
        stop,
        [literal for literal in map(_literal_write, body) if literal],
        frozenset(line for s in imports for line in range(s.lineno, (s.end_lineno or 0) + 1)),
        frozenset(_conditional_lines(tree)),
        calls,
        bool(re.search(r"\bstdin\b|\binput\(", text)),
        hashlib.sha256("\n".join(relevant).encode(errors="replace")).hexdigest(),
    )


def _conditional_lines(tree: ast.Module) -> Iterator[int]:
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and "__name__" not in ast.unparse(node.test):
            yield from range(node.body[0].lineno, (node.end_lineno or 0) + 1)


def _calls_for_effect(tree: ast.Module) -> list[tuple[int, str, bool]]:
    """Such a call may change private or native state, where no comparison would find it."""
    packages = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            packages.update({a.asname or top_level(a.name): a.name for a in node.names})
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            packages.update({a.asname or a.name: node.module for a in node.names})
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            called = ast.unparse(node.value.func)
            package = top_level(packages.get(top_level(called), ""))
            if package and package not in _FOLLOWED and not _NO_BEARING.search(called):
                found.append((node.lineno, package, node.col_offset == 0))
    return found


def _will_load_dynamo(steps: list[Step], rest: str) -> bool:
    """DDP's constructor always imports it: 800 modules, as slow as torch itself.

    Knowing that ahead spares a first launch as much as a later one.
    """
    names = " ".join(step.module for step in steps if isinstance(step, Import))
    writes = re.search(r"environ\[[^\]]*\] *=[^=]|environ\.(?!get)|putenv|sys\.path|dotenv", rest)
    return "DistributedDataParallel" in names + rest and "init_process_group" in rest and not writes


def _unwrap(statement: ast.stmt) -> list[ast.stmt]:
    """An optional import's `try` is that import, where the fallback does next to nothing."""
    if isinstance(statement, ast.Try) and not statement.finalbody:
        tried = statement.body
        others = [*statement.orelse, *(s for handler in statement.handlers for s in handler.body)]
        if isinstance(tried[0], (ast.Import, ast.ImportFrom)) and all(
            map(_is_inert, [*tried[1:], *others])
        ):
            return tried[:1]
    return [statement]


def _steps(statement: ast.stmt) -> list[Step] | None:
    if isinstance(statement, ast.Import):
        return [Import(alias.name, by_user=True) for alias in statement.names]
    if isinstance(statement, ast.ImportFrom):
        if statement.level or not statement.module:
            return None
        names = [f"{statement.module}:{a.name}" for a in statement.names if a.name != "*"]
        return [Import(name, by_user=True) for name in (statement.module, *names)]
    if literal := _literal_write(statement):
        return [Write(*literal)]
    return [] if _is_inert(statement) else None


def _literal_write(statement: ast.stmt) -> tuple[str, str] | None:
    if not (isinstance(statement, ast.Assign) and len(statement.targets) == 1):
        return None
    target, value = statement.targets[0], statement.value
    if not (isinstance(target, ast.Subscript) and ast.unparse(target.value) == "os.environ"):
        return None
    if isinstance(target.slice, ast.Constant) and isinstance(value, ast.Constant):
        name, text = target.slice.value, value.value
        if isinstance(name, str) and isinstance(text, str) and _is_settable(name, text):
            return name, text
    return None


def _is_settable(name: str, value: str) -> bool:
    return bool(name) and "=" not in name and "\0" not in name + value


def _is_inert(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Pass):
        return True
    if isinstance(statement, ast.FunctionDef):
        return not statement.decorator_list
    if isinstance(statement, ast.If):
        return ast.unparse(statement.test).endswith("TYPE_CHECKING") and not statement.orelse
    if isinstance(statement, ast.Assign):
        if not all(isinstance(target, ast.Name) for target in statement.targets):
            return False
    elif not isinstance(statement, ast.Expr):
        return False
    calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
    return not _TOUCHES_PROCESS.search(ast.unparse(statement)) and all(
        _HARMLESS.fullmatch(ast.unparse(call.func)) for call in calls
    )
