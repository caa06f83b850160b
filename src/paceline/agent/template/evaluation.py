"""Works out a script's simplest expressions, such as the path that it adds to `sys.path`."""

from __future__ import annotations

import ast
import os
import pathlib
import sys
from collections.abc import Collection, Mapping

UNKNOWN = object()

_MODULES = {"os": os, "pathlib": pathlib, "sys": sys}
# None of these changes anything, and none reads more than the script's place and its variables.
_ATTRIBUTES = {"path", "join", "dirname", "basename", "abspath", "realpath", "normpath", "split"}
_ATTRIBUTES |= {"expanduser", "getcwd", "pardir", "curdir", "sep", "environ", "get", "getenv"}
_ATTRIBUTES |= {"Path", "parent", "parents", "resolve", "absolute", "joinpath", "as_posix", "cwd"}
_NODES = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.List, ast.Load),
    *(ast.BinOp, ast.Add, ast.Div, ast.JoinedStr, ast.FormattedValue, ast.UnaryOp, ast.Not),
    *(ast.Compare, ast.In, ast.NotIn, ast.Eq, ast.NotEq, ast.Is, ast.IsNot),
)


def imported_value(dotted: str) -> object:
    """What an import of that name gives, if expressions may use it."""
    module, *attributes = dotted.split(".")
    if module not in _MODULES or not _ATTRIBUTES.issuperset(attributes):
        return UNKNOWN
    value: object = _MODULES[module]
    for attribute in attributes:
        value = getattr(value, attribute, UNKNOWN)
    return value


def evaluate(node: ast.expr, values: Mapping[str, object], varying: Collection[str]) -> object:
    """`values`: those of the names in scope. `varying`: the variables that are not known yet."""
    names = {"str": str, **values}
    for part in ast.walk(node):
        if not isinstance(part, _NODES):
            return UNKNOWN
        if isinstance(part, ast.Attribute) and part.attr not in _ATTRIBUTES:
            return UNKNOWN
        if isinstance(part, ast.Name):
            value = names.get(part.id, UNKNOWN)
            if value is UNKNOWN or (isinstance(value, str) and value in varying):
                return UNKNOWN
        if isinstance(part, ast.Constant) and part.value in varying:
            return UNKNOWN
    try:
        return eval(compile(ast.Expression(node), "", "eval"), {"__builtins__": {}, **names})
    except Exception:
        return UNKNOWN
