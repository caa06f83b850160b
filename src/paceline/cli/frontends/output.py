"""What a front end shows and leaves behind, which is what torchrun does."""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path

from paceline.agent.formats.agent_config import TorchrunOptions
from paceline.agent.formats.events import Failure
from paceline.agent.formats.records import FOLDED, STDOUT, Output
from paceline.agent.logs import torchrun_logs
from paceline.cli.follow import Labeller
from paceline.runs.history import History


def labeller(extras: TorchrunOptions) -> Labeller:
    """Plain output has no label, teed output has torchrun's, and redirected output is not shown."""

    def label(output: Output, history: History) -> bytes | None:
        if not (output.source.isdigit() and history.start):
            return b""
        rank = int(output.source)
        first = max((x for x in history.first_ranks if x <= rank), default=0)
        local_rank = rank - first
        stream = "stdout" if output.stream == STDOUT else "stderr"
        if output.stream == FOLDED or not torchrun_logs.is_shown(extras, local_rank):
            return None
        if torchrun_logs.selects(extras["tee"], local_rank, stream):
            return torchrun_logs.prefix(extras, rank, local_rank)
        return None if torchrun_logs.selects(extras["redirects"], local_rank, stream) else b""

    return label


def write_error_file(failure: Failure, exit_code: int) -> None:
    """Where the launcher's own TORCHELASTIC_ERROR_FILE says, as schedulers expect."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        extra = {"py_callstack": failure.traceback, "timestamp": str(int(time.time()))}
        message = {"message": failure.message, "extraInfo": extra, "errorCode": exit_code}
        with contextlib.suppress(OSError):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(json.dumps({"message": message}))
