"""Reads the user's source, without running it, for what its imports may depend on."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from ..imports.module_origin import top_level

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
    r"|printoptions|detect_anomaly"
)


class Source(NamedTuple):
    prologue: int
    """The last line before which the file does nothing but import."""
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


UNREADABLE = Source(0, [], frozenset(), frozenset(), [], False, "")


def parse(path: str) -> tuple[str, ast.Module | None]:
    """A file's text, and its tree unless it is too large, or perhaps in a newer Python's syntax."""
    try:
        with open(path, "rb") as file:
            data = file.read(_SIZE_LIMIT + 1)
    except (OSError, ValueError):
        return "", None
    text = data.decode(errors="replace")
    if len(data) > _SIZE_LIMIT:
        return text, None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return text, ast.parse(data)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return text, None


def read(path: str) -> Source:
    text, tree = parse(path)
    if tree:
        with contextlib.suppress(RecursionError):
            return _analyse(tree, text)
    return UNREADABLE._replace(digest=_digest(text))


def may_change(called: str) -> bool:
    """Whether calling this for its effect may change private or native state, unseen."""
    return top_level(called) not in _FOLLOWED and not _NO_BEARING.search(called)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _analyse(tree: ast.Module, text: str) -> Source:
    lines = text.split("\n")
    body = [inner for statement in tree.body for inner in _unwrap(statement)]
    imports = [s for s in body if isinstance(s, (ast.Import, ast.ImportFrom))]
    last_import = imports[-1].lineno if imports else 0

    prologue = 0
    for statement in body:
        if not (statement in imports or _literal_write(statement) or _is_inert(statement)):
            break
        prologue = statement.end_lineno or statement.lineno

    relevant = [
        ast.dump(node) for node in ast.walk(tree) if isinstance(node, (ast.Import, ast.ImportFrom))
    ]
    relevant += [line.strip() for line in lines if _TOUCHES_PROCESS.search(line)]
    relevant += [ast.dump(s) for s in body if s.lineno <= last_import and not _is_inert(s)]
    calls = _calls_for_effect(tree)
    relevant += sorted({package for _, package, _ in calls})
    return Source(
        prologue,
        [literal for literal in map(_literal_write, body) if literal],
        frozenset(line for s in imports for line in range(s.lineno, (s.end_lineno or 0) + 1)),
        frozenset(_conditional_lines(tree)),
        calls,
        bool(re.search(r"\bstdin\b|\binput\(", text)),
        _digest("\n".join(relevant)),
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
            if package and may_change(f"{package}.{called}"):
                found.append((node.lineno, package, node.col_offset == 0))
    return found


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


def _literal_write(statement: ast.stmt) -> tuple[str, str] | None:
    if not (isinstance(statement, ast.Assign) and len(statement.targets) == 1):
        return None
    target, value = statement.targets[0], statement.value
    if not (isinstance(target, ast.Subscript) and ast.unparse(target.value) == "os.environ"):
        return None
    if isinstance(target.slice, ast.Constant) and isinstance(value, ast.Constant):
        name, text = target.slice.value, value.value
        if isinstance(name, str) and isinstance(text, str) and is_settable(name, text):
            return name, text
    return None


def is_settable(name: str, value: str) -> bool:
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
