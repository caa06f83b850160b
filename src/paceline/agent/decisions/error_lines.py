"""Sorts the errors that NCCL, CUDA and other native libraries print. Pure.

A native library that fails says why on standard error and aborts, and may bury that line under its
own stack. So the lines are matched as they pass, and explain the worker's end when it comes.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from enum import Enum, auto

from ..formats.reports import Clue, FailureKind, FailureReport
from . import blame

MARKS = (
    *(b"CUDA", b"Cuda", b"NCCL", b"nccl", b"TCPStore", b"what():", b"Assertion", b"(): "),
    *(b"GPU", b"Check failed", b"corrupt", b"LLVM ERROR", b"smashing", b"preamble", b"timeout"),
)
"""Output with none of these holds no error line, and is not searched."""

_LONGEST = 400
_ABORTED = 128 + 6


class Meaning(Enum):
    """In the order in which they explain a worker's end."""

    HARDWARE = auto()
    ASSERTION = auto()
    SCRIPT = auto()
    DEVICE = auto()
    CALLS_DIFFER = auto()
    TIMED_OUT = auto()
    CRASH = auto()
    LOST_PEER = auto()


_CUDA = r"(?:CUDA error: |Cuda failure (?:\d+ )?')"
_PATTERNS = (
    (Meaning.HARDWARE, _CUDA + r"uncorrectable (?:ECC|NVLink) error.*"),
    (Meaning.ASSERTION, r"\S+:\d+: \S.{0,300}: block: \[[\d,]+\], thread: \[[\d,]+\] Assertion .*"),
    (Meaning.SCRIPT, r"CUDA out of memory\..*|Duplicate GPU detected.*"),
    (Meaning.SCRIPT, r"Multiple Ranks are using the same GPU.*"),
    (Meaning.DEVICE, _CUDA + r"(?:unspecified launch|CUDA-capable device|unknown error).*"),
    (Meaning.DEVICE, _CUDA + r"Invalid access of peer GPU memory.*"),
    (Meaning.DEVICE, r"ProcessGroupNCCL's watchdog got stuck for \d+ seconds"),
    (Meaning.SCRIPT, _CUDA + ".*"),
    (Meaning.CALLS_DIFFER, r"op\.preamble\.length <= op\.nbytes\. \d+ vs \d+"),
    (Meaning.CALLS_DIFFER, r"Detected mismatch between collectives.*|DDP expects same model.*"),
    (Meaning.TIMED_OUT, r"Watchdog caught collective operation timeout.*"),
    (Meaning.LOST_PEER, r"NCCL error: remote process exited.*|ncclRemoteError: .*"),
    (Meaning.LOST_PEER, r"NCCL communicator was aborted.*|Received a dump signal due to .*"),
    (Meaning.LOST_PEER, r'TCPStore check for dump key.*|Failed to check the "should dump".*'),
    (Meaning.CRASH, r"(?<=what\(\):  ).+|Check failed: .*|LLVM ERROR: .*|\*\*\* stack smashing.*"),
    (
        Meaning.CRASH,
        r"^(?:(?:free|malloc|realloc|munmap_chunk)\(\): |double free or |corrupted ).*",
    ),
    (Meaning.CRASH, r"Assertion [`'].* failed\."),
)
_ASSERTION = re.compile(r"(\S+:\d+): (.*): block: .* (Assertion .* failed)")
_TIMED_OUT = re.compile(r"(?<!connection )(timed out|timeout)|monitoredBarrier", re.IGNORECASE)
_NOISE = re.compile(r"frame #\d+:|(\[rank\d+\]:)?\[W\d{3,4} ")
_OUT_OF_MEMORY = re.compile(r"CUDA out of memory\. .*? is free\.")


def find(text: str) -> dict[Meaning, str]:
    """The first line of each meaning, from where its error begins."""
    found: dict[Meaning, str] = {}
    for line in text.splitlines():
        for meaning, pattern in _PATTERNS:
            if match := re.search(pattern, line[: 10 * _LONGEST]):
                if meaning is Meaning.CRASH and blame.lost_a_peer(line):
                    meaning = Meaning.LOST_PEER
                found.setdefault(meaning, match[0].strip()[:_LONGEST])
                break
    return found


def only_lost_a_peer(last_lines: list[str]) -> bool:
    """Native frames name the library, and its warnings a peer, whatever the process died of."""
    return blame.lost_a_peer("\n".join(x for x in last_lines if not _NOISE.match(x)))


def explain_exception(
    report: FailureReport, origin: str, printed: Mapping[Meaning, str], device: str
) -> FailureReport:
    """`origin`: the message of the exception that began it. `device`: the rank's, in words."""
    raised = find(f"{report.message}\n{origin}")
    is_from_a_library = report.consequence or Meaning.SCRIPT in raised or Meaning.DEVICE in raised
    if is_from_a_library and Meaning.HARDWARE in printed:
        raised.setdefault(Meaning.HARDWARE, printed[Meaning.HARDWARE])
    if Meaning.HARDWARE in raised:
        return _broken_device(report, raised[Meaning.HARDWARE], device)
    headline = report.message.partition("\n")[0]
    # After an assertion, whichever call comes next fails, in cuBLAS or cuDNN too.
    if Meaning.ASSERTION in printed and re.search("CUDA|cuDNN|Cuda", report.message):
        said = _assertion(printed[Meaning.ASSERTION])
        return report._replace(message=f"{headline}: {said}", consequence=False)
    if shortage := _OUT_OF_MEMORY.search(headline):
        return report._replace(message=headline[: shortage.end()])
    if own := raised.get(Meaning.DEVICE) or raised.get(Meaning.SCRIPT):
        clue = Clue.DEVICE if Meaning.DEVICE in raised else Clue.NONE
        # NCCL gives its reason on the last of several lines.
        message = report.message if own in headline else f"{headline}: {own}"
        return report._replace(message=message, consequence=False, clue=clue)
    if Meaning.CALLS_DIFFER in raised:
        return report._replace(consequence=True, clue=Clue.CALLS_DIFFER)
    if report.consequence and (_TIMED_OUT.search(origin) or Meaning.TIMED_OUT in printed):
        return report._replace(clue=Clue.TIMED_OUT)
    return report


def explain_death(
    report: FailureReport, printed: Mapping[Meaning, str], device: str
) -> FailureReport:
    """For a worker that died, or exited with a failure, and gave no report of its own."""
    meaning = next((meaning for meaning in Meaning if meaning in printed), None)
    # A SIGKILL or a segmentation fault has a cause of its own, whatever was printed before.
    if meaning is None or (report.kind is not FailureKind.EXIT and report.exit_code != _ABORTED):
        return report
    line = _assertion(printed[meaning]) if meaning is Meaning.ASSERTION else printed[meaning]
    if meaning is Meaning.HARDWARE:
        return _broken_device(report, line, device)
    if meaning is Meaning.CRASH and report.kind is FailureKind.EXIT:
        return report
    clues = {
        Meaning.DEVICE: Clue.DEVICE,
        Meaning.CALLS_DIFFER: Clue.CALLS_DIFFER,
        Meaning.TIMED_OUT: Clue.TIMED_OUT,
    }
    return report._replace(
        message=f"{report.message}: {line}",
        consequence=meaning in (Meaning.CALLS_DIFFER, Meaning.TIMED_OUT, Meaning.LOST_PEER),
        clue=clues.get(meaning, Clue.NONE),
    )


def of_a_live_worker(printed: Mapping[Meaning, str], device: str) -> FailureReport | None:
    """The error that has ruined its CUDA context, if it has printed one."""
    if Meaning.HARDWARE in printed:
        return _broken_device(
            FailureReport(FailureKind.HARDWARE), printed[Meaning.HARDWARE], device
        )
    if Meaning.ASSERTION in printed:
        return FailureReport(FailureKind.EXCEPTION, message=_assertion(printed[Meaning.ASSERTION]))
    return None


def _broken_device(report: FailureReport, line: str, device: str) -> FailureReport:
    message = f"met a hardware fault on {device}: {line}"
    return report._replace(
        kind=FailureKind.HARDWARE, message=message, consequence=False, clue=Clue.NONE
    )


def _assertion(line: str) -> str:
    parts = _ASSERTION.match(line)
    if parts:
        kernel = re.sub(r"[<(].*", "", parts[2]).rpartition(" ")[2]
        line = f"{parts[3]} in the kernel {kernel} ({os.path.basename(parts[1])})"
    return f"{line}. CUDA_LAUNCH_BLOCKING=1 shows the call that caused it"
