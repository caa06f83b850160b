"""The layout of a run's folder. docs/formats.md says what each file holds."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.agent.formats import revision
from paceline.job.files import read_json

_RECORD, _SUMMARY = "run.json", "summary.json"


class _File:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: RunFolder, _: type) -> Path:
        return folder.path / self._name


class RunFolder:
    record = _File(_RECORD)
    summary = _File(_SUMMARY)
    submitting = _File("submitting")
    outputs = _File("outputs")
    revision = _File(revision.FILE_NAME)
    revision_lock = _File("revision.guard")

    # Of a remote run.
    handle = _File("handle.json")
    submission_lock = _File("handle.lock")
    handle_lock = _File("handle.update.lock")
    over = _File("over")
    platform_events = _File("platform.events")
    logs_missing = _File("logs-missing")
    sent_code = _File("code.json")
    sent_code_lock = _File("code.guard")

    # Where the nodes read this folder, or the watcher does for them.
    orders = _File("orders.json")
    control = _File("control")
    private = _File("private.json")
    boot = _File("paceline/agent/boot.py")

    batch_script = _File("job.sbatch")
    slurm_output = _File("slurm.out")
    scheduler_output = _File("scheduler.out")
    code_archive = _File("snapshot.zip")
    hosts_state = _File("hosts.json")
    watcher_lock = _File("watcher.lock")
    watcher_output = _File("watcher.out")
    sagemaker_hosts = _File("hosts")

    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = path.name

    def __str__(self) -> str:
        return str(self.path)

    def of_run(self, id: str) -> RunFolder:
        return RunFolder(self.path.with_name(id))

    @property
    def shared_outputs(self) -> Path:
        """Where nodes that the user starts have their default output folders."""
        return self.path.parent.parent / "outputs"

    def node(self, slot: int, suffix: str = "") -> Path:
        """A local node's files differ only in their suffix."""
        return self.path / f"node-{slot}{suffix}"

    def append_to_control(self, line: str) -> None:
        with self.control.open("a") as file:
            file.write(f"{line}\n")

    def files(self, suffix: str) -> Iterator[Path]:
        return self.path.glob(f"*{suffix}")

    # These two join no paths, which would slow `ls` among thousands of runs.
    def read_record(self) -> dict[str, Any]:
        return read_json(f"{self.path}/{_RECORD}")

    def read_summary(self) -> dict[str, Any]:
        return read_json(f"{self.path}/{_SUMMARY}")
