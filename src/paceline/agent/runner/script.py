"""Runs the script just as `python SCRIPT` or `python -m MODULE` would."""

from __future__ import annotations

import builtins
import os
import sys
from importlib.machinery import BuiltinImporter, SourceFileLoader, SourcelessFileLoader

_ARCHIVES = (".pyz", ".zip")


def arrange(command: list[str]) -> None:
    """Set `sys.argv`, `sys.path` and `__main__` as the interpreter does for this command."""
    as_module = command[0] == "-m"
    sys.argv[:] = ["-m", *command[2:]] if as_module else command
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[1:] = ["-u", *command]
    if not getattr(sys.flags, "safe_path", False):
        folder = os.getcwd() if as_module else os.path.dirname(os.path.realpath(command[0]))
        sys.path.insert(0, folder)
    if command[0].endswith(_ARCHIVES):
        sys.path[0] = os.path.abspath(command[0])
    # The very module that the interpreter made: multiprocessing may already have an alias of it.
    main = vars(sys.modules["__main__"])
    annotated = "__annotations__" in main
    main.clear()
    main.update(__name__="__main__", __doc__=None, __package__=None, __loader__=BuiltinImporter)
    main.update(__spec__=None, __builtins__=builtins)
    if annotated:
        main["__annotations__"] = {}
    if not as_module:
        main.update(__file__=os.path.join(os.getcwd(), command[0]), __cached__=None)


def run(command: list[str]) -> None:
    main = vars(sys.modules["__main__"])
    if command[0] == "-m" or command[0].endswith(_ARCHIVES):
        import runpy

        target = (command[1], True) if command[0] == "-m" else ("__main__", False)
        runpy._run_module_as_main(*target)  # type: ignore[attr-defined]
        return
    path = main["__file__"]
    if path.endswith(".pyc"):
        main["__loader__"] = SourcelessFileLoader("__main__", path)
        code = main["__loader__"].get_code("__main__")
    else:
        main["__loader__"] = SourceFileLoader("__main__", path)
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, main)
