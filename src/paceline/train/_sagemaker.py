"""The folder that SageMaker copies to S3, late and a file at a time. It deletes there too."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import zlib
from pathlib import Path

from paceline.train import _checksums
from paceline.train._folder import Folder

_INSTANCE = "instance"


def folder_for(path: Path, keep: int) -> Folder:
    """A plain one, anywhere else."""
    base = os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml")
    config = Path(base, "input/config/checkpointconfig.json")
    try:
        uploaded = Path(json.loads(config.read_text())["LocalPath"])
        instance = config.stat().st_mtime_ns
    except (OSError, ValueError, LookupError, TypeError):
        return Folder(path, keep)
    if path.resolve().is_relative_to(uploaded.resolve()):
        return UploadedFolder(path, keep, instance)
    return Folder(path, keep)


class UploadedFolder(Folder):
    is_uploaded = True

    def __init__(self, path: Path, keep: int, instance: int) -> None:
        """`instance` differs after an interruption, and not after a worker's restart."""
        super().__init__(path, keep)
        self._instance = instance

    def partial(self, serial: int) -> Path:
        """S3 has no renaming. A checkpoint is whole once its facts are there and hold."""
        return self.whole(serial)

    def scratch(self, rank: int) -> Path:
        """Outside, so that only the first instance uploads."""
        return Path(tempfile.gettempdir(), f"paceline-{zlib.crc32(bytes(self.path)):08x}-{rank}")

    def origin(self) -> dict[str, int]:
        return {_INSTANCE: self._instance}

    def commit(self, serial: int) -> None:
        """Also spare the newest that S3 has, and the first one on its way there."""
        self._verified[serial] = self._files(serial)
        sound = [x for x in self.serials() if self._is_finite(x) and self._is_sound(x)]
        safe = next((x for x in reversed(sound) if self._is_in_s3(x)), 0)
        kept = {serial, *sound[-self.keep :], safe, *[x for x in sound if x > safe][:1]}
        # Until a newer one is in S3, a damaged one may be all that there is to mend.
        kept |= {x for x in self._damaged if x > safe}
        for old in set(self.serials()) - kept:
            shutil.rmtree(self.whole(old), ignore_errors=True)

    def _is_in_s3(self, serial: int) -> bool:
        path = self.whole(serial)
        try:
            facts = _checksums.read_facts(path)
        except _checksums.DamagedError:
            return False
        files = [path / name for name in facts.get("checksums", ())]
        if facts.get(_INSTANCE) != self._instance:  # so it came from there
            return all(file.exists() for file in files)
        return all(map(_is_marked_as_uploaded, files))


def _is_marked_as_uploaded(file: Path) -> bool:
    """AWS's XGBoost container waits for the same marks before it deletes a checkpoint."""
    is_on_its_way = os.path.exists(f"{file}.sagemaker-uploading")
    return os.path.exists(f"{file}.sagemaker-uploaded") and not is_on_its_way
