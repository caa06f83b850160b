"""The plan of a first launch: what the script will import, foreseen from its source.

It follows the script into its own modules and functions, and runs none of them. It only has to be
right as a rule, since workers check each import. It ends where it would be guessing, since a wrong
guess costs a redo.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder

from ..imports import process_state
from ..imports.module_origin import OWN, STANDARD, ModuleOrigins, lineage, top_level
from . import scan
from .evaluation import UNKNOWN, evaluate, imported_value
from .messages import Prediction
from .own_packages import is_large
from .plan import Import, Step, Write

_MOST_SOURCE = 600_000  # bytes; reading more would take longer than it can save
_CHANGES_THE_PROCESS = re.compile(
    r"os\.(f?chdir|putenv|unsetenv|system|popen|exec\w+|sched_setaffinity|rename|replace)"
    r"|(os\.environb?|sys\.(argv|meta_path|modules))\.(?!get$|copy$|items$|keys$|index$).+"
    r"|sys\.path\.(remove|pop)|subprocess\..+|.*\.import_module|.*dotenv.*|.*\.setup_root"
    r"|exec|eval|setattr|__import__|contextlib\.(redirect_std|chdir).*"
)
_CHANGES_A_CONTAINER = re.compile(r"\.(append|extend|insert|update|add|setdefault|pop|clear)$")
_SETS_A_VARIABLE = re.compile(r"environ\[[^\]]*\] *=[^=]|environ\.(?!get)")
_DISTURBS = re.compile(r"putenv|dotenv|chdir|setaffinity|sys\.(stdout|stderr|argv) *=[^=]")
# DDP's constructor and every optimiser's import it: 800 modules, as slow as torch itself.
_LOADS_DYNAMO = re.compile(r"DistributedDataParallel|\boptim\.[A-Z]")
_MAKES_A_GROUP = re.compile(
    r"init_process_group|horovod\.torch|from paceline\.train import .*\bdistribute\b"
)


class _Scope:
    """What is known of the names in one of the user's modules, or in one call of a function."""

    def __init__(self, file: str, name: str, package: str) -> None:
        self.file = file
        self.name = name
        self.package = package
        self.imported: dict[str, str] = {}
        """For each name that an import bound, its full dotted name."""
        self.functions: dict[str, ast.FunctionDef] = {}
        self.values: dict[str, object] = {"__file__": file, "__name__": name}

    def copy(self) -> _Scope:
        scope = _Scope(self.file, self.name, self.package)
        scope.imported, scope.functions = dict(self.imported), dict(self.functions)
        scope.values = dict(self.values)
        return scope

    def inside(self, function: ast.FunctionDef) -> _Scope:
        scope = self.copy()
        for node in ast.walk(function.args):
            if isinstance(node, ast.arg):
                scope.bind(node.arg)
        return scope

    def bind(self, name: str, value: object = UNKNOWN) -> None:
        self.imported.pop(name, None)
        self.functions.pop(name, None)
        self.values[name] = value

    def bind_import(self, name: str, dotted: str) -> None:
        self.bind(name, imported_value(dotted))
        self.imported[name] = dotted

    def dotted(self, node: ast.expr) -> str:
        """`os.path.join` for `osp.join`. Subscripts and calls on the way are left out."""
        if isinstance(node, ast.Name):
            return self.imported.get(node.id, node.id)
        if isinstance(node, ast.Attribute):
            return f"{self.dotted(node.value)}.{node.attr}"
        return self.dotted(node.value) if isinstance(node, ast.Subscript) else ""


def predict(
    command: Sequence[str], origins: ModuleOrigins, varying: Collection[str], opening: int
) -> Prediction:
    """Call it with `sys.path` as the script will find it.

    `opening`: up to this line of the script, an import of a large package of the user's is planned.
    """
    path, variables = list(sys.path), process_state.Variables(varying, lambda *_: None)
    walk = _Walk(origins, varying, opening)
    try:
        with contextlib.suppress(RecursionError):
            walk.main(command)
    finally:
        sys.path[:] = path
        variables.undo()
    return walk.result()


class _Walk:
    """Goes through statements in the order in which they will run.

    `sure` is false for those that may not run at all. Their imports are not planned.
    """

    def __init__(self, origins: ModuleOrigins, varying: Collection[str], opening: int) -> None:
        self._opening = opening
        self._in_opening = False
        self._own_packages: dict[str, str] = {}
        self._origins = origins
        self._varying = varying
        self._steps: list[Step] = []
        self._stop = ""
        self._missed_an_import = False
        self._own: dict[str, _Scope] = {}
        self._sources: dict[str, list[str]] = {}
        self._bytes_read = 0
        self._known_writes: set[tuple[str, int]] = set()
        self._called: set[ast.FunctionDef] = set()
        self._libraries: set[str] = set()
        self._changed: set[str] = set()
        """The libraries that the script has called so far, for their effect."""

    def main(self, command: Sequence[str]) -> None:
        if command[0] != "-m":
            self._run_file(_Scope(os.path.abspath(command[0]), "__main__", ""))
            return
        name, spec = command[1], _find(command[1])
        if spec and spec.submodule_search_locations is not None:
            name, spec = f"{name}.__main__", _find(f"{name}.__main__")
        if spec and spec.origin:
            scope = _Scope(spec.origin, "__main__", name.rpartition(".")[0])
            if scope.package:
                self._import(scope.package, sure=True)
            self._run_file(scope)

    def result(self) -> Prediction:
        steps = self._steps
        if self._will_load_dynamo():
            steps.append(Import("torch._dynamo"))
        while steps and isinstance(steps[-1], Write):
            steps.pop()
        stop = self._stop if self._missed_an_import else ""
        return Prediction(steps, stop, list(self._sources), self._own_packages)

    def _will_load_dynamo(self) -> bool:
        """Only in a script that makes its own process group: a trainer sets variables first."""
        if "torch" not in self._libraries or self._missed_an_import:
            return False
        for file, lines in self._sources.items():
            for number, line in enumerate(lines, 1):
                unknown = (file, number) not in self._known_writes
                if _DISTURBS.search(line) or (unknown and _SETS_A_VARIABLE.search(line)):
                    return False
        text = "\n".join(line for lines in self._sources.values() for line in lines)
        return bool(_MAKES_A_GROUP.search(text) and _LOADS_DYNAMO.search(text))

    def _run_file(self, scope: _Scope) -> None:
        text, tree = scan.parse(scope.file)
        self._bytes_read += len(text)
        self._sources[scope.file] = text.split("\n")
        if tree:
            self._run(tree.body, scope, sure=True)
        else:
            self._cannot_follow(scope.name)

    def _run(self, body: Sequence[ast.stmt], scope: _Scope, sure: bool) -> bool:
        """Return whether what follows is still sure to run."""
        for statement in body:
            sure = self._statement(statement, scope, sure) and sure
        return sure

    def _statement(self, node: ast.stmt, scope: _Scope, sure: bool) -> bool:
        """Return False if it may leave its function."""
        self._in_opening = node.lineno <= self._opening
        if isinstance(node, ast.Import):
            for alias in node.names:
                self._import(alias.name, sure)
                name = alias.asname or top_level(alias.name)
                scope.bind_import(name, alias.name if alias.asname else name)
        elif isinstance(node, ast.ImportFrom):
            self._import_from(node, scope, sure)
        elif isinstance(node, ast.FunctionDef):
            scope.bind(node.name)
            if not node.decorator_list:  # else there is no telling what a call does
                scope.functions[node.name] = node
        elif isinstance(node, ast.If):
            return self._if(node, scope, sure)
        elif isinstance(node, ast.Try):
            return self._try(node, scope, sure)
        elif not (sure and self._follow_setting(node, scope)):
            return self._other(node, scope, sure)
        return True

    def _if(self, node: ast.If, scope: _Scope, sure: bool) -> bool:
        if ast.unparse(node.test).endswith("TYPE_CHECKING"):
            return self._run(node.orelse, scope, sure) or not sure
        holds = evaluate(node.test, scope.values, self._varying)
        has_imports = any(isinstance(x, (ast.Import, ast.ImportFrom)) for x in ast.walk(node))
        # The plan is remembered, so its imports must not rest on a variable's present value.
        if holds is UNKNOWN or (has_imports and "__name__" not in ast.unparse(node.test)):
            return self._other(node, scope, sure)
        return self._run(node.body if holds else node.orelse, scope, sure) or not sure

    def _try(self, node: ast.Try, scope: _Scope, sure: bool) -> bool:
        """An optional import takes the way that the installed packages allow."""
        goes_on = sure
        for statement in node.body:
            if node.handlers and _needs_a_missing_package(statement):
                goes_on = self._run(node.handlers[0].body, scope, goes_on)
                break
            goes_on = self._run([statement], scope, goes_on)
        else:
            goes_on = self._run(node.orelse, scope, goes_on)
        return self._run(node.finalbody, scope, goes_on) or not sure

    def _other(self, node: ast.stmt, scope: _Scope, sure: bool) -> bool:
        """Look for anything in it that could matter to a later import."""
        for part in _expressions(node):
            if isinstance(part, ast.Call):
                for_effect = isinstance(node, ast.Expr) and part is node.value
                self._call(part, scope, sure, for_effect)
            elif not isinstance(getattr(part, "ctx", None), (ast.Store, ast.Del)):
                continue
            elif isinstance(part, ast.Name):
                scope.bind(part.id)
            elif isinstance(part, (ast.Attribute, ast.Subscript)):
                self._change(scope.dotted(part), scope, part.lineno)
        runs_once = isinstance(node, (ast.With, ast.ClassDef))
        if isinstance(node, ast.ClassDef):
            scope = scope.copy()
        for statement in _inner_statements(node):
            self._statement(statement, scope, sure and runs_once)
        may_return = any(isinstance(x, ast.Return) for x in ast.walk(node))
        return isinstance(node, ast.ClassDef) or not may_return

    def _call(self, call: ast.Call, scope: _Scope, sure: bool, for_effect: bool) -> None:
        called = scope.dotted(call.func)
        module, _, name = called.rpartition(".")
        home = self._own.get(module) if module else scope
        if home and (function := home.functions.get(name)):
            is_generator = any(
                isinstance(x, (ast.Yield, ast.YieldFrom)) for x in ast.walk(function)
            )
            if function not in self._called and not is_generator:
                self._called.add(function)
                self._run(function.body, home.inside(function), sure)
        elif _CHANGES_THE_PROCESS.fullmatch(called) or _opens_for_writing(called, call):
            self._end_at(scope, call.lineno)
        elif for_effect and sure and top_level(called) in self._libraries:
            if scan.may_change(called):
                self._changed.add(top_level(called))  # just as it will be learned
        elif _CHANGES_A_CONTAINER.search(called) or (for_effect and scan.may_change(called)):
            self._change(called, scope, call.lineno)

    def _change(self, dotted: str, scope: _Scope, line: int) -> None:
        package = top_level(dotted)
        is_imported = any(top_level(name) == package for name in scope.imported.values())
        if is_imported and package not in self._own and not dotted.startswith("sys.path."):
            self._end_at(scope, line)

    def _follow_setting(self, node: ast.stmt, scope: _Scope) -> bool:
        """Do as the statement does, if it gives a name, a variable or `sys.path` a known value."""

        def value(expression: ast.expr) -> object:
            return evaluate(expression, scope.values, self._varying)

        if isinstance(node, ast.Assign) and len(node.targets) == 1:
            target = node.targets[0]
            if isinstance(target, ast.Name) and (known := value(node.value)) is not UNKNOWN:
                is_constant = isinstance(known, (str, int, os.PathLike))
                scope.bind(target.id, known if is_constant else UNKNOWN)
                return True
            if isinstance(target, ast.Subscript) and scope.dotted(target) == "os.environ":
                return self._set(target.slice, value(node.value), scope, overwrite=True)
        if not (isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call)):
            return False
        called = scope.dotted(call.func)
        if called == "os.environ.setdefault" and len(call.args) == 2:
            return self._set(call.args[0], value(call.args[1]), scope, overwrite=False)
        if called in ("sys.path.insert", "sys.path.append"):
            arguments = [value(argument) for argument in call.args]
            if arguments and isinstance(arguments[-1], str):
                with contextlib.suppress(TypeError):
                    getattr(sys.path, called.rpartition(".")[2])(*arguments)
                    return True
        return False

    def _set(self, key: ast.expr, value: object, scope: _Scope, overwrite: bool) -> bool:
        name = getattr(key, "value", None)
        if not isinstance(name, str):
            return False
        if name not in self._varying:
            if self._stop or not (isinstance(value, str) and scan.is_settable(name, value)):
                return False
            if overwrite or name not in os.environ:
                os.environ[name] = value
                self._steps.append(Write(name, value))
        self._known_writes.add((scope.file, key.lineno))
        return True

    def _import_from(self, node: ast.ImportFrom, scope: _Scope, sure: bool) -> None:
        try:
            module = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), scope.package
            )
        except (ImportError, ValueError):
            return
        self._import(module, sure)
        for alias in node.names:
            if alias.name == "*":
                continue
            dotted = f"{module}.{alias.name}"
            if source := self._own.get(module):
                if alias.name not in source.values and _find(dotted):
                    self._import(dotted, sure)
                dotted = source.imported.get(alias.name, dotted)
            else:
                self._import(f"{module}:{alias.name}", sure)
            scope.bind_import(alias.asname or alias.name, dotted)
            if source and alias.name in source.values:
                scope.values[alias.asname or alias.name] = source.values[alias.name]

    def _import(self, name: str, sure: bool) -> None:
        package = top_level(name)
        if not sure or name in self._own:
            return
        spec = _find(package)
        if spec and self._in_opening and not self._stop:
            self._plan_if_large(spec)
        place = self._origins.of_spec(spec) if spec else OWN
        if place == OWN:
            self._import_own(name.partition(":")[0])
        elif self._stop or package in self._changed:
            if self._stop and place != STANDARD and package not in self._libraries:
                self._missed_an_import = True
        else:
            if place != STANDARD:
                self._libraries.add(package)
            disturbed = sorted(process_state.PATCHED + other for other in self._changed)
            self._steps.append(Import(name, by_user=True, disturbed=disturbed))

    def _plan_if_large(self, spec: ModuleSpec) -> None:
        is_package = spec.has_location and spec.submodule_search_locations is not None
        if is_package and self._origins.of_spec(spec) == OWN and not self._own:
            folder = os.path.dirname(spec.origin or "")
            if is_large(folder):
                self._own_packages[spec.name] = folder
                self._origins.count_as_installed(folder)

    def _import_own(self, name: str) -> None:
        for module in lineage(name):
            if module in self._own:
                continue
            spec = _find(module)
            if spec is None or self._stop or self._bytes_read > _MOST_SOURCE:
                self._cannot_follow(module)
                return
            is_package = spec.submodule_search_locations is not None
            package = module if is_package else module.rpartition(".")[0]
            self._own[module] = _Scope(spec.origin or "", module, package)
            if spec.has_location:
                self._run_file(self._own[module])

    def _cannot_follow(self, module: str) -> None:
        self._stop = self._stop or f"what your module {module} imports is not known yet"
        self._missed_an_import = True

    def _end_at(self, scope: _Scope, line: int) -> None:
        where = f"line {line} of {os.path.basename(scope.file)}"
        self._stop = self._stop or f"{where} may affect the imports after it"


def _find(name: str) -> ModuleSpec | None:
    """As `importlib.util.find_spec`, which would import the module's parents."""
    parent = name.rpartition(".")[0]
    try:
        if not parent:
            return importlib.util.find_spec(name)
        folders = getattr(_find(parent), "submodule_search_locations", None)
        # By its last name alone, since a namespace package would look its parent up.
        return PathFinder.find_spec(name.rpartition(".")[2], _listed(folders)) if folders else None
    except (ImportError, ValueError):
        return None


def _listed(folders: Sequence[str]) -> list[str]:
    """Iterating over a namespace package's folders would look for them again, on `sys.path`."""
    return list(getattr(folders, "_path", folders))


def _needs_a_missing_package(node: ast.stmt) -> bool:
    if isinstance(node, ast.Import):
        return any(_find(top_level(alias.name)) is None for alias in node.names)
    if isinstance(node, ast.ImportFrom) and node.module and not node.level:
        return _find(top_level(node.module)) is None
    return False


def _opens_for_writing(called: str, call: ast.Call) -> bool:
    modes = [*call.args[1:2], *(word.value for word in call.keywords if word.arg == "mode")]
    return called == "open" and any("w" in ast.unparse(mode) for mode in modes)


def _expressions(node: ast.AST) -> Iterator[ast.expr]:
    """Those that the statement itself works out, innermost first, less its inner statements'."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (ast.stmt, ast.Lambda)):
            yield from _expressions(child)
            if isinstance(child, ast.expr):
                yield child


def _inner_statements(node: ast.AST) -> Iterator[ast.stmt]:
    if isinstance(node, ast.AsyncFunctionDef):
        return
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        elif not isinstance(child, ast.expr):
            yield from _inner_statements(child)
