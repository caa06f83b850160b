"""Finds the checkpoint for `--resume-from`, on the first node."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import string
from collections.abc import Mapping

from ..context import AgentContext
from ..state import whole_files

_MARKER = ".paceline-began"
"""What is older than this file was written neither by this run nor by one that it continues."""


class CheckpointFinder:
    def __init__(self, context: AgentContext) -> None:
        self._log = context.log
        self._pattern = context.config.resume_from
        self._since, self._is_fresh = 0.0, context.config.fresh
        if self._pattern is None:
            return
        self._pattern = _expanded(self._pattern, context.env)
        marker = os.path.join(context.config.output_dir, _MARKER)
        with contextlib.suppress(OSError):
            _mark(marker, context.config.run_id if context.config.fresh else "")
        self._since = _written_at(marker) or context.began

    def newest(self) -> str | None:
        if self._pattern is None:
            return None
        times = {path: _written_at(path) for path in glob.glob(self._pattern, recursive=True)}
        ours = [path for path, time in times.items() if time >= self._since]
        ours.sort(key=lambda path: (times[path], _numbers(path)))
        if times and not ours and not self._is_fresh:
            self._log.note_once(
                f"{max(times, key=times.__getitem__)} is not this run's, so it is not used. To go "
                "on from it, stop this run and use `paceline restart` on the one that wrote it"
            )
        while ours:
            path = ours.pop()
            if whole_files.is_whole(path) and not (ours and _lacks_a_file(path, ours[-1])):
                self._log.note(f"resuming from {path}")
                return path
            self._log.warn_once(f"{path} is incomplete, so it is skipped")
        return None


def _expanded(pattern: str, env: Mapping[str, str]) -> str:
    """What a variable or `~` stands for is a plain path, even if it has brackets."""
    values = {name: glob.escape(value) for name, value in env.items()}
    first, slash, rest = string.Template(pattern).safe_substitute(values).partition("/")
    home = glob.escape(os.path.expanduser(first)) if first.startswith("~") else first
    return home + slash + rest


def _mark(path: str, fresh_run: str) -> None:
    """`--fresh` renews it, but only once: the same run may be requeued."""
    with open(path, "a+") as file:
        file.seek(0)
        if fresh_run and file.read() != fresh_run:
            file.truncate(0)
            file.write(fresh_run)


def _written_at(path: str) -> float:
    """0 if it is gone. A folder's own time does not change when a file in it is rewritten."""
    try:
        files = [os.path.join(path, name) for name in whole_files.files_in(path)]
        return max(map(os.path.getmtime, files or [path]))
    except OSError:
        return 0.0


def _numbers(path: str) -> list[int]:
    """For files of one moment, on a disk whose times are coarse."""
    return [int(digits) for digits in re.findall("[0-9]{1,18}", path)]


def _lacks_a_file(folder: str, earlier: str) -> bool:
    """A save that was cut off between two files leaves each of them whole."""
    return bool(_kinds_of_file(earlier) - _kinds_of_file(folder))


def _kinds_of_file(folder: str) -> set[str]:
    return {re.sub("[0-9]+", "", name) for name in whole_files.files_in(folder)}
