"""Keeps track of the code that a remote run was sent, for `paceline restart`."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from paceline.agent.formats.revision import File, Revision
from paceline.agent.system import code_folder, digests, revisions
from paceline.agent.system.code_folder import CodeFolder, LeftAlone
from paceline.backends.base import PlanContext
from paceline.backends.platform_log import PlatformLog, locked
from paceline.backends.run_folder import RunFolder
from paceline.job.errors import UsageError
from paceline.job.files import read_json, write_json, write_whole

if TYPE_CHECKING:
    from paceline.job.bundle import Bundle
    from paceline.job.spec import Job

_FORMAT = 1
_LIMIT = 64 << 20


class CodeHome(NamedTuple):
    """The run whose code folder a run works in: itself, or the first of those that it continues."""

    id: str
    submitted: dict[str, str]
    """The digests of the files that the folder began with."""
    submitted_at: float


def remember(folder: RunFolder, sent: Mapping[str, str]) -> None:
    stored = {"format": _FORMAT, "digests": dict(sent), "revised": [], "time": time.time()}
    write_json(folder.sent_code, stored)


def id_of_the_home(folder: RunFolder) -> str:
    return str(read_json(folder.handle).get("code_in") or folder.id)


def home_of(folder: RunFolder) -> CodeHome | None:
    """None if that run has been removed, or has no list of its files."""
    home = folder.of_run(id_of_the_home(folder))
    stored = read_json(home.sent_code)
    if stored.get("format") != _FORMAT:
        return None
    submitted = stored["digests"]
    if "revised" not in stored:  # an earlier release noted nothing on the nodes
        last = revisions.read(str(home.revision))
        submitted |= {x.name: digests.of_file(x.mode, x.contents) for x in last.files}
    return CodeHome(home.id, submitted, stored.get("time") or home.sent_code.stat().st_mtime)


def inherited(code: Bundle, context: PlanContext, folder: RunFolder) -> dict[str, str]:
    """For the handle of a new run, where the nodes' disks outlast the job."""
    if not (context.continues and code.workdir) or context.attachment:
        return {}
    home = home_of(folder.of_run(context.continues[-1]))
    return {"code_in": home.id} if home else {}


def copy_to_the_shared_disk(code: Bundle, folder: RunFolder) -> None:
    """The agent and the code, for nodes that read the run's folder."""
    home = home_of(folder)
    if home is None or home.id == folder.id:
        code.copy_to(folder.path)
        return
    entries = {entry.name: entry for entry in code.entries}
    shared = CodeFolder(str(folder.of_run(home.id)), home.submitted, home.submitted_at)
    left = shared.replace_all(code.digests(), lambda x: (entries[x].mode, entries[x].read()))
    code_folder.share(str(folder), home.id)
    code._replace(entries=[]).copy_to(folder.path)
    report(left, shared.path, folder)


def report(left: LeftAlone, path: str, folder: RunFolder) -> None:
    """Of the code folder at `path`, which a new run has taken over."""
    _send_from_now_on(left.not_replaced, folder)  # the user may yet delete the job's
    for text in left.warnings(path):
        PlatformLog(folder).warn(text, key=digests.of_value(text))


def with_the_changes(
    revision: Revision, job: Job, context: PlanContext, folder: RunFolder
) -> Revision:
    from paceline.backends import planning

    stored, home = read_json(folder.sent_code), home_of(folder)
    if home is None or "revised" not in stored:
        problem = f"run {folder.id} is still going, and has no list of the files that it got."
        raise UsageError(problem, remedy=f"First: paceline stop {folder.id}")
    code, before = planning.gather(job, context), stored["digests"]
    before |= dict.fromkeys(stored["revised"])
    now = code.digests()
    changed = [entry for entry in code.entries if now[entry.name] != before.get(entry.name)]
    if sum(entry.size for entry in changed) > _LIMIT:
        biggest = max(changed, key=lambda entry: entry.size).path
        raise UsageError(
            f"the changes to the code are over {_LIMIT >> 20} MiB. The biggest is {biggest}.",
            remedy="Name it in .pacelineignore, or stop the run first.",
        )
    files = [File.of(entry.name, entry.mode, entry.read()) for entry in changed]
    revision = revision._replace(files=files, removed=sorted(before.keys() - now.keys()))
    submitted = {name: home.submitted[name] for name in revision.names if name in home.submitted}
    return revision._replace(submitted=submitted, submitted_at=home.submitted_at)


def keep(revision: Revision, folder: RunFolder) -> None:
    _send_from_now_on(revision.names, folder)  # a node may miss this revision
    write_whole(folder.revision, revision.encode())


def _send_from_now_on(names: Iterable[str], folder: RunFolder) -> None:
    with locked(folder.sent_code_lock):
        stored = read_json(folder.sent_code)
        write_json(folder.sent_code, {**stored, "revised": sorted({*stored["revised"], *names})})
