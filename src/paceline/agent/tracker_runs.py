"""Gives the runs in W&B and MLflow the job's final state, which no killed worker can."""

from __future__ import annotations

import json
from collections.abc import Mapping

from .formats import codec
from .formats.agent_config import BOOT
from .formats.worker_messages import TrackerRunSeen

_PATIENCE = 60.0
_MOST = 50


class OpenTrackerRuns:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[TrackerRunSeen, float]] = {}
        self.attempt_at = 0.0
        """When the last attempt began."""

    def hear(self, run: TrackerRunSeen) -> None:
        if not run.is_over:  # it is opened again, and so comes last
            self._seen.pop(run.journal, None)
        self._seen[run.journal] = run, self.attempt_at

    def endings(self, state: str) -> list[tuple[TrackerRunSeen, str]]:
        """A run that a later attempt has not continued has failed. The latest is the job's."""
        current = [run for run, at in self._seen.values() if at == self.attempt_at]
        latest = {run.tracker: run for run in current}.values()
        earlier = [run for run, at in self._seen.values() if at != self.attempt_at]
        found = [(run, "failed") for run in earlier if not run.is_over]
        if state != "succeeded":
            found += [(run, state) for run in current if run in latest or not run.is_over]
        return found[::-1][:_MOST]

    def end(self, state: str, python: str | None, env: Mapping[str, str]) -> list[str]:
        """With the workers' Python, which has the trackers. Return the problems."""
        if not (python and (endings := self.endings(state))):
            return []
        import subprocess

        orders = json.dumps([(codec.to_json(run), its_state) for run, its_state in endings])
        try:
            done = subprocess.run(
                [python, BOOT, "trackers"],
                input=orders,
                env=env,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                errors="replace",
                timeout=_PATIENCE,
            )
        except (OSError, subprocess.TimeoutExpired):
            return [f"the trackers could not be told within {_PATIENCE:g}s how the job has ended"]
        return done.stdout.splitlines()[:3]
