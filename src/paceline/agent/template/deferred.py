"""Lets a library that only notes its rank at import be preloaded, as Lightning does.

The assignment that reads the rank is made again by each worker. That is sound if the statement
does nothing else, which its source shows, and if no import uses its value, which a placeholder
in the value's place shows.
"""

from __future__ import annotations

import ast
import builtins
import functools
import gc
import os
import sys
import weakref
from types import CodeType, FrameType, FunctionType
from typing import Any, Callable, Union

from .journal import REDO, ImportJournal

_Assignment = Union[ast.Assign, ast.AnnAssign]

_ABSENT = object()
_ENVIRONMENT = ("os.environ.get", "os.getenv", "os.environ")
_CONVERSIONS = ("int", "str")
_PLAIN_NODES = (
    *(ast.Assign, ast.Expr, ast.For, ast.If, ast.Return, ast.Pass, ast.Break, ast.Continue),
    *(ast.BinOp, ast.BoolOp, ast.Compare, ast.Constant, ast.IfExp, ast.Tuple, ast.List),
    *(ast.UnaryOp, ast.operator, ast.boolop, ast.cmpop, ast.unaryop, ast.expr_context),
)
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "pow")
_SPECIAL_METHODS = (
    *("bool", "int", "index", "float", "str", "repr", "format", "hash", "len", "iter", "neg"),
    *("eq", "ne", "lt", "le", "gt", "ge", "contains", "getitem", "getattribute"),
    *_OPERATORS,
    *(f"r{name}" for name in _OPERATORS),
)


def _placeholder(value: object, on_use: Callable[[], None]) -> object:
    """Acts as `value` does, so that the import can go on and show its other faults."""

    def method(name: str) -> Callable[..., Any]:
        def use(_: object, *args: object) -> Any:
            on_use()
            return getattr(value, name)(*args)

        return use

    methods = {f"__{name}__": method(f"__{name}__") for name in _SPECIAL_METHODS}
    return type("Placeholder", (), methods)()


class _Statement:
    """`NAME = value` or `function.NAME = value`, at the top level of a module."""

    def __init__(self, node: _Assignment, tree: ast.Module, module: dict[str, Any]) -> None:
        """Raise ValueError unless it is one, and only computes its value from variables."""
        self.lines = range(node.lineno, (node.end_lineno or 0) + 1)
        self._module = module
        self._functions = {n.lineno: n for n in tree.body if isinstance(n, ast.FunctionDef)}
        self._globals: dict[str, object] = {}
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        self._target = ast.unparse(targets[0])
        owner, _, self.name = self._target.rpartition(".")
        if len(targets) > 1 or not self.name.isidentifier() or node.value is None:
            raise ValueError
        if owner and type(module.get(owner)) is not FunctionType:
            raise ValueError
        self.holder: dict[str, Any] = vars(module[owner]) if owner else module
        self.before = self.holder.get(self.name, _ABSENT)
        self._check(node.value, ())
        self._code: CodeType = compile(ast.Expression(node.value), module["__file__"], "eval")

    def names_are_unchanged(self) -> bool:
        return all(self._module.get(name, _ABSENT) is old for name, old in self._globals.items())

    def undo(self) -> None:
        if self.before is _ABSENT:
            self.holder.pop(self.name, None)
        else:
            self.holder[self.name] = self.before
        self.before = _ABSENT  # it may be another statement's placeholder

    def redo(self, reason: str) -> str | None:
        try:
            value = eval(self._code, self._module)
        except Exception:
            return reason
        self.holder[self.name] = value
        return None if _is_watchable(value) else reason

    def _check(self, node: ast.AST, local_names: tuple[str, ...]) -> None:
        parts: list[ast.AST] = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Name):
            if node.id not in local_names and type(self._global(node.id)) not in (int, str):
                raise ValueError
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            self._check_callee(node.value, local_names)
            parts = [node.slice]
        elif isinstance(node, ast.Call) and self._reads_its_own_target(node):
            parts = [node.args[2]]
        elif isinstance(node, ast.Call) and not node.keywords:
            self._check_callee(node.func, local_names)
            parts = list(node.args)
        elif not isinstance(node, _PLAIN_NODES):
            raise ValueError
        for part in parts:
            self._check(part, local_names)

    def _reads_its_own_target(self, call: ast.Call) -> bool:
        """`getattr(function, "NAME", default)`, which keeps an earlier value."""
        if ast.unparse(call.func) != "getattr" or len(call.args) != 3:
            return False
        owner, name = ast.unparse(call.args[0]), getattr(call.args[1], "value", None)
        self._global(owner)
        return f"{owner}.{name}" == self._target and self._global("getattr") is getattr

    def _check_callee(self, node: ast.expr, local_names: tuple[str, ...]) -> None:
        name = ast.unparse(node)
        if name.partition(".")[0] in local_names:
            raise ValueError
        if name in _ENVIRONMENT and self._global("os") is os:
            return
        seen = name in self._globals
        function = self._global(name)
        if name in _CONVERSIONS and function is getattr(builtins, name):
            return
        if not isinstance(function, FunctionType) or function.__globals__ is not self._module:
            raise ValueError
        code = function.__code__
        definition = self._functions.get(code.co_firstlineno)  # none, if it is decorated
        if definition is None or function.__defaults__ or function.__kwdefaults__:
            raise ValueError
        if not seen:
            for statement in definition.body:
                self._check(statement, code.co_varnames)

    def _global(self, name: str) -> object:
        self._globals[name] = self._module.get(name, _ABSENT)
        return self._module.get(name, getattr(builtins, name, None))


def _is_watchable(value: object) -> bool:
    """`is None` and `is True` would pass a placeholder unseen."""
    return type(value) in (int, str)


class _Deferred:
    def __init__(self, statement: _Statement, owner: str, reason: str) -> None:
        self.statement = statement
        self.owner = owner
        self.reason = reason
        self.placeholder: Callable[[], object] = lambda: None


class DeferredAssignments:
    def __init__(self, journal: ImportJournal) -> None:
        self._journal = journal
        self._deferred: list[_Deferred] = []
        self._running: FrameType | None = None

    def defer(self, reason: str) -> bool:
        """The running import reads a variable that varies. Return whether workers can redo that.

        `reason` is why the module is unsafe, should that turn out to be wrong.
        """
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        if frame is None or frame.f_globals.get("__name__") != self._journal.current:
            return False
        if frame is self._running:
            return True
        statement = _statement_at(frame)
        if statement is None or sys.gettrace():
            return False
        self._running = frame
        deferred = _Deferred(statement, self._journal.current, reason)
        frame.f_trace = functools.partial(self._trace, deferred)
        sys.settrace(lambda *_: None)
        return True

    def undo(self) -> None:
        """Take the placeholders away. Call `judge` once nothing of ours holds them."""
        for deferred in reversed(self._deferred):
            statement = deferred.statement
            in_place = statement.holder.get(statement.name) is deferred.placeholder()
            if not (in_place and statement.names_are_unchanged()):
                self._offend(deferred)
            statement.undo()

    def judge(self) -> None:
        if any(deferred.placeholder() is not None for deferred in self._deferred):
            gc.collect()
        for deferred in self._deferred:
            if deferred.placeholder() is not None:  # an import has copied it
                self._offend(deferred)

    def _trace(self, deferred: _Deferred, frame: FrameType, event: str, _: object) -> Any:
        """Wait for the statement's end."""
        statement = deferred.statement
        if event == "line" and frame.f_lineno in statement.lines:
            return frame.f_trace
        sys.settrace(None)
        frame.f_trace = self._running = None
        value = statement.holder.get(statement.name)
        inherited = any(value is other.placeholder() for other in self._deferred)
        if event == "exception" or not (inherited or _is_watchable(value)):
            self._offend(deferred)
            return None
        on_use = functools.partial(self._offend, deferred)
        placeholder = value if inherited else _placeholder(value, on_use)
        statement.holder[statement.name] = placeholder
        deferred.placeholder = weakref.ref(placeholder)
        self._deferred.append(deferred)
        self._journal.add(REDO, functools.partial(statement.redo, deferred.reason))
        return None

    def _offend(self, deferred: _Deferred) -> None:
        self._journal.mark_unsafe(deferred.reason, deferred.owner)


def _statement_at(frame: FrameType) -> _Statement | None:
    module = frame.f_globals
    try:
        tree = ast.parse(module["__loader__"].get_source(module["__name__"]))
        (node,) = [n for n in tree.body if n.lineno <= frame.f_lineno <= (n.end_lineno or 0)]
        last_line = node.end_lineno or 0
        shares_a_line = any(
            other is not node and (other.lineno == last_line or other.end_lineno == node.lineno)
            for other in tree.body
        )
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and not shares_a_line:
            return _Statement(node, tree, module)
    except (AttributeError, ImportError, KeyError, SyntaxError, TypeError, ValueError):
        pass  # no source, or not such a statement
    return None
