"""`python -m ... RUN_FOLDER RESULTS STATE`: what SageMaker does once a job's workers have ended."""

from __future__ import annotations

import sys
import tarfile
from pathlib import Path

from paceline.agent.formats import events
from paceline.backends.platform_log import events_in
from paceline.backends.run_folder import RunFolder

_ARCHIVES = {"model.tar.gz": "model", "output.tar.gz": "output/data"}


def pack(folder: RunFolder, results: Path, state: str) -> None:
    hosts = sorted(folder.sagemaker_hosts.iterdir())
    for archive, part in _ARCHIVES.items():
        merged: dict[str, Path] = {}
        for host in hosts:
            for path in sorted((host / part).rglob("*")):
                name = path.relative_to(host / part).as_posix()
                if merged.setdefault(name, path) != path and not path.is_dir():
                    print(f"several hosts wrote {name}; {archive} has the first one's")
        partial = results / f".{archive}"
        with tarfile.open(partial, "w:gz", compresslevel=1) as file:
            for name, path in merged.items():
                file.add(path, name, recursive=False)
        partial.replace(results / archive)
    failures = [x for x in events_in(folder.node(0, ".events")) if isinstance(x, events.Failure)]
    reason = hosts[0] / "output/failure"
    if failures and state == "failed" and not reason.exists():
        reason.write_text(failures[-1].message, errors="replace")


if __name__ == "__main__":
    try:
        pack(RunFolder(Path(sys.argv[1])), Path(sys.argv[2]), sys.argv[3])
    except OSError as error:
        sys.exit(f"cannot pack the results ({error}). They are in {sys.argv[1]}/hosts")
