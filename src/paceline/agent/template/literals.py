"""Tells from the source where a running import has got an argument from."""

from __future__ import annotations

import ast
import contextlib
import random
import sys
import tokenize
from collections.abc import Collection, Iterator
from types import FrameType

from ..imports.module_origin import OURS

_ARITHMETIC = (ast.Constant, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop)


def is_written_out(value: object) -> bool:
    """Whether a call that is under way has it as an argument or a default, directly or by name."""
    wanted = list(_parts(value))
    for frame in _running():
        if wanted:
            written = [part for constant in _constants(frame) for part in _parts(constant)]
            wanted = [x for x in wanted if not any(type(x) is type(y) and x == y for y in written)]
    return not wanted


def calls_any(functions: Collection[str]) -> bool:
    """Whether the file of a call that is under way calls a function of one of these names."""
    files = {
        frame.f_code.co_filename for frame in _running() if frame.f_globals is not vars(random)
    }
    calls = (node for file in files for node in _nodes(file) if isinstance(node, ast.Call))
    return any(getattr(call.func, "id", "") in functions for call in calls)


def _running() -> Iterator[FrameType]:
    """From the innermost frame to that of the module which is being imported."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if not frame.f_code.co_filename.startswith(OURS):
            yield frame
            if frame.f_code.co_name == "<module>":
                return
        frame = frame.f_back


def _nodes(path: str) -> list[ast.AST]:
    try:
        with tokenize.open(path) as file:
            return list(ast.walk(ast.parse(file.read())))
    except (OSError, SyntaxError, ValueError):
        return []


def _parts(value: object) -> Iterator[object]:
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _parts(item)
    else:
        yield value


def _constants(frame: FrameType) -> Iterator[object]:
    nodes = _nodes(frame.f_code.co_filename)
    for node in nodes:
        if isinstance(node, ast.Call):
            given = [*node.args, *(keyword.value for keyword in node.keywords)]
        elif isinstance(node, ast.FunctionDef):
            given = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
        else:
            continue
        if node.lineno <= frame.f_lineno <= (node.end_lineno or 0):
            for argument in given:
                with contextlib.suppress(ArithmeticError, TypeError, ValueError):
                    yield _evaluate(_definition(argument, nodes))


def _definition(argument: ast.expr, nodes: list[ast.AST]) -> ast.expr:
    """What a name stands for, if its file assigns to it only once."""
    if isinstance(argument, ast.Name):
        uses = (x for x in nodes if isinstance(x, ast.Name) and x.id == argument.id)
        stores = [x for x in uses if isinstance(x.ctx, ast.Store)]
        for node in nodes:
            if isinstance(node, ast.Assign) and node.targets == stores:
                return node.value
            if isinstance(node, ast.AnnAssign) and [node.target] == stores and node.value:
                return node.value
    return argument


def _evaluate(node: ast.expr) -> object:
    if all(isinstance(part, _ARITHMETIC) for part in ast.walk(node)):
        return eval(compile(ast.Expression(node), "<seed>", "eval"), {})
    return ast.literal_eval(node)
