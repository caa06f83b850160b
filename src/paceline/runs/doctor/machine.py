"""What an examination's facts mean for a job. Pure."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from paceline.backends.base import Finding
from paceline.runs.doctor.examination import MODULES

_ENOUGH_SHARED_MEMORY = 1 << 30
_ENOUGH_FILES = 4096


def findings(facts: dict[str, Any], framework: str, hardware: str) -> Iterator[Finding]:
    """`hardware`: as the agent describes it."""
    python = facts["python"]
    if facts["system"] == "Linux":
        yield Finding("ok", "interpreter", f"Python {facts['version']} at {python}")
    else:
        detail = f"Python {facts['version']} on {facts['system']}, where every start is cold"
        yield Finding("warning", "interpreter", detail, "Use Linux for quick restarts.")
    yield _frameworks(facts, framework)
    yield _accelerators(facts["torch"], hardware)
    if (free := facts["shared_memory"]) is not None:
        yield _shared_memory(free)
    yield _open_files(*facts["open_files"])


def _frameworks(facts: dict[str, Any], wanted: str) -> Finding:
    found, pip = facts["frameworks"], f"{facts['python']} -m pip install"
    elsewhere = "or name another interpreter with --python."
    if wanted != "auto" and wanted not in found:
        remedy = f"Run {pip} {MODULES[wanted]}, {elsewhere}"
        return Finding("problem", "frameworks", f"{MODULES[wanted]} is not installed", remedy)
    if error := facts["torch"].get("error"):
        remedy = f"Run {pip} --force-reinstall torch, {elsewhere}"
        return Finding("problem", "frameworks", f"torch cannot be imported: {error}", remedy)
    if not found:
        detail = f"none of {', '.join(MODULES.values())} is installed"
        return Finding("warning", "frameworks", detail, f"Run {pip} torch, {elsewhere}")
    versions = (f"{MODULES[name]} {version}".strip() for name, version in found.items())
    return Finding("ok", "frameworks", ", ".join(versions))


def _accelerators(torch: dict[str, Any], hardware: str) -> Finding:
    count, several, model = hardware.partition(" x ")
    if not (several and count.isdigit()):
        return Finding("ok", "accelerators", f"none; {hardware}")
    if model != "Gaudi" and torch.get("usable", int(count)) < int(count):
        detail = f"{hardware} visible, but torch can use {torch['usable']}"
        remedy = "Install a build of torch for this driver, and check CUDA_VISIBLE_DEVICES."
        return Finding("problem", "accelerators", detail, remedy)
    return Finding("ok", "accelerators", hardware)


def _shared_memory(free: int) -> Finding:
    if free >= _ENOUGH_SHARED_MEMORY:
        return Finding("ok", "/dev/shm", f"{free / (1 << 30):.1f} GiB free")
    detail = f"{free >> 20} MiB free. Data loaders and NCCL die of SIGBUS when it fills up"
    remedy = "Give a container --shm-size=8g; on a host, mount -o remount,size=8G /dev/shm."
    return Finding("warning", "/dev/shm", detail, remedy)


def _open_files(soft: int, hard: int) -> Finding:
    if not 0 <= soft < _ENOUGH_FILES:
        return Finding("ok", "open files", "no limit" if soft < 0 else f"up to {soft}")
    detail = f"up to {soft}. Data loaders take one for each tensor on its way"
    remedy = f"Run ulimit -n {min(hard, 65536) if hard > 0 else 65536} first."
    if 0 <= hard < _ENOUGH_FILES:
        remedy = "Raise nofile in /etc/security/limits.conf, or the container's --ulimit."
    return Finding("warning", "open files", detail, remedy)
