"""The code that travels with a remote job: a snapshot, so that later edits change nothing."""

from __future__ import annotations

import io
import os
import posixpath
import shutil
import stat
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import platformdirs

from paceline.agent.system import digests
from paceline.job import ignoring
from paceline.job.errors import UsageError, quote
from paceline.job.spec import Job

MOST_FILES = 20_000
FOLDER_MODE = stat.S_IFDIR | 0o755
_NEVER = (".git", ".hg", "__pycache__")
_PACKAGE = Path(__file__).parent.parent
_REMEDY = "Name what the job does not need in .pacelineignore, or give a smaller --code"


class Entry(NamedTuple):
    name: str
    path: Path
    size: int
    link: str | None = None
    """What it points to, if it stays a symbolic link."""

    @property
    def mode(self) -> int:
        if self.link is not None:
            return stat.S_IFLNK | 0o777
        return stat.S_IFREG | (0o755 if os.access(self.path, os.X_OK) else 0o644)

    def read(self) -> bytes:
        if self.link is not None:
            return os.fsencode(self.link)
        return self.readable_path().read_bytes()

    def readable_path(self) -> Path:
        if not os.access(self.path, os.R_OK):
            raise UsageError(f"you have no permission to read {self.path}.", remedy=f"{_REMEDY}.")
        return self.path


class Bundle(NamedTuple):
    entries: list[Entry]
    workdir: str | None
    """Where the job starts, within the snapshot. None: no code is sent."""
    command: list[str]

    def digests(self) -> dict[str, str]:
        return {entry.name: digests.of_file(entry.mode, entry.read()) for entry in self.entries}

    def copy_to(self, folder: Path) -> None:
        """As `archive` would unpack, less the config."""
        for entry in (*our_files(), *self.entries):
            target = folder / entry.name
            target.parent.mkdir(parents=True, exist_ok=True)
            if entry.link is None:
                shutil.copy2(entry.readable_path(), target)
            else:
                target.symlink_to(entry.link)
        (folder / (self.workdir or "")).mkdir(exist_ok=True, parents=True)

    def archive(self, files: Mapping[str, str], limit: int, where: str) -> bytes:
        """A zipapp that starts the agent. Equal contents give equal bytes."""
        buffer, sizes = io.BytesIO(), {}
        with zipfile.ZipFile(buffer, "w") as archive:

            def add(name: str, data: bytes, mode: int) -> int:
                archive.writestr(added := member(name, mode), data, zipfile.ZIP_DEFLATED)
                return added.compress_size

            add("__main__.py", (_PACKAGE / "agent/unpack.py").read_bytes(), 0o644)
            for name, text in files.items():
                add(name, text.encode(), 0o600)
            if self.workdir:
                add(f"{self.workdir}/", b"", FOLDER_MODE)
            for entry in (*our_files(), *with_text_names(self.entries, where)):
                sizes[entry.name] = add(entry.name, entry.read(), entry.mode)
        if buffer.tell() > limit:
            packed = [entry._replace(size=sizes.get(entry.name, 0)) for entry in self.entries]
            raise _too_large(packed, limit, "compressed", where)
        return buffer.getvalue()


def member(name: str, mode: int) -> zipfile.ZipInfo:
    """Of an archive."""
    made = zipfile.ZipInfo(name)
    made.external_attr, made.create_system = mode << 16, 3
    return made


def with_text_names(entries: list[Entry], where: str) -> list[Entry]:
    """An archive can hold no others."""
    for entry in entries:
        if any("\ud800" <= character <= "\udfff" for character in entry.name):
            raise UsageError(
                f"the name {quote(entry.name)} is not UTF-8.", where, remedy="Rename it."
            )
    return entries


def gather(job: Job, limit: int, origins: Mapping[str, str], attachment: Path | None) -> Bundle:
    """`limit`: on the files' bytes together. `attachment`: a folder that holds the script."""
    if job.code is None and attachment:
        return _attach(Bundle([], "code", list(job.command)), attachment)
    if job.code is None:
        return Bundle([], None, list(job.command))
    where = origins.get("code", "--code")
    root, here = Path(os.path.realpath(os.path.expanduser(job.code))), Path.cwd().resolve()
    if not root.is_dir():
        raise UsageError(
            f"{quote(job.code)} is not a folder.",
            where,
            remedy="Name a folder, or give --code none.",
        )
    entries: list[Entry] = []
    for entry in _walk(root, root, ignoring.inherited_rules(root)):
        entries.append(entry)
        if len(entries) > MOST_FILES:
            raise UsageError(
                f"{root} holds more than {MOST_FILES} files.", where, remedy=f"{_REMEDY}."
            )
    if sum(entry.size for entry in entries) > limit:
        raise _too_large(entries, limit, "in all", where)
    start = here if here.is_relative_to(root) else root
    if attachment:
        return _attach(Bundle(entries, _name(start, root), list(job.command)), attachment)
    command = _within(job, root, start, {entry.name for entry in entries}, origins["command"])
    return Bundle(entries, _name(start, root), command)


def left_out(job: Job) -> list[str]:
    """What only git's ignore files keep from being sent, and the job might need."""
    found: list[Path] = []
    root = Path(os.path.realpath(os.path.expanduser(job.code or "")))
    if job.code is not None:
        list(_walk(root, root, ignoring.inherited_rules(root), found))
    return [
        path.relative_to(root).as_posix() + "/" * path.is_dir()
        for path in found
        if not (_is_no_code(path) or _is_a_by_product(path) or ignoring.is_on_purpose(path))
    ]


def _is_a_by_product(path: Path) -> bool:
    """Of Python or of a tool. Hidden files count too, but for `.env`, which scripts read."""
    is_hidden = path.name.startswith(".") and not path.name.startswith(".env")
    return is_hidden or path.suffix in (".pyc", ".egg-info")


def _attach(bundle: Bundle, folder: Path) -> Bundle:
    entries = [
        x._replace(name=x.name.replace("code", "call", 1)) for x in _walk(folder, folder, [])
    ]
    script = posixpath.relpath(f"/call/{Path(bundle.command[0]).name}", f"/{bundle.workdir}")
    return bundle._replace(entries=bundle.entries + entries, command=[script, *bundle.command[1:]])


def _name(path: Path, root: Path) -> str:
    return ("code" / path.relative_to(root)).as_posix()


def _within(job: Job, root: Path, start: Path, names: set[str], where: str) -> list[str]:
    """The command, with its script named from where the job starts."""
    first, *rest = job.command
    # A program may be the image's or the cluster's, and so may a module.
    if first == "-m" or (job.no_python and (os.sep not in first or os.path.isabs(first))):
        ours = os.path.isabs(first) and Path(first).parent.resolve().is_relative_to(root)
        if not ours:
            return list(job.command)
    given = Path(first) if os.path.exists(first) else start / first
    if not given.is_file():
        elsewhere = "If it is in the image, add --code none." if job.image else "Check the path."
        raise UsageError(f"there is no script {quote(first)}.", where, remedy=elsewhere)
    script = given.parent.resolve() / given.name
    if not script.is_relative_to(root):
        problem = f"{quote(first)} is outside --code ({root})."
        raise UsageError(problem, where, remedy="Give a folder that holds it.")
    if _name(script, root) not in names:
        problem = f"{quote(first)} is left out of the code."
        raise UsageError(problem, where, remedy=f"Add '!{script.name}' to .pacelineignore.")
    relative = Path(os.path.relpath(script, start)).as_posix()
    return [f"./{relative}" if job.no_python or relative.startswith("-") else relative, *rest]


def _walk(
    folder: Path, root: Path, rules: ignoring.Rules, ignored: list[Path] | None = None
) -> Iterator[Entry]:
    """Adds to `ignored` what the rules leave out."""
    pending = [(folder, rules)]
    for folder, rules in pending:
        rules = rules + ignoring.rules_in(folder)
        try:
            children = sorted(folder.iterdir())
        except OSError as error:
            raise UsageError(
                f"cannot read {folder}: {error.strerror}.", remedy=f"{_REMEDY}."
            ) from None
        for path in children:
            is_folder = os.path.isdir(path)
            if path.name in _NEVER:
                continue
            if ignoring.is_ignored(path, is_folder, rules):
                if ignored is not None:
                    ignored.append(path)
                continue
            target = Path(os.path.realpath(path))
            if path.is_symlink() and target.is_relative_to(root):
                yield Entry(_name(path, root), path, 0, os.path.relpath(target, folder))
            elif os.path.isfile(path):
                yield Entry(_name(path, root), path, path.stat().st_size)
            elif path.is_symlink():  # such as to a data set on a shared disk
                yield Entry(_name(path, root), path, 0, str(target))
            elif is_folder and not _is_no_code(path):
                pending.append((path, rules))


def _is_no_code(folder: Path) -> bool:
    """An environment, or our own store."""
    homes = [platformdirs.user_state_path("paceline"), platformdirs.user_cache_path("paceline")]
    homes += map(Path, filter(None, [os.environ.get("PACELINE_HOME")]))
    if str(folder) in (os.path.realpath(os.path.expanduser(home)) for home in homes):
        return True
    # The last two: another store's Slurm run, or a dry run's, either of which may hold secrets.
    marks = (
        ["pyvenv.cfg"],
        ["conda-meta"],
        ["orders.json", "control"],
        ["run.json", "handle.json"],
    )
    return any(all(os.path.exists(folder / name) for name in names) for names in marks)


def our_files() -> list[Entry]:
    paths = [_PACKAGE / "__init__.py", _PACKAGE / "_version.py"]
    paths += sorted(path for part in ("agent", "train") for path in (_PACKAGE / part).rglob("*.py"))
    return [Entry(path.relative_to(_PACKAGE.parent).as_posix(), path, 0) for path in paths]


def _too_large(entries: list[Entry], limit: int, how: str, where: str) -> UsageError:
    def size(count: int) -> str:
        return f"{count / (1 << 20):.1f} MiB"

    biggest = sorted(entries, key=lambda entry: -entry.size)[:5]
    names = ", ".join(f"{e.name.removeprefix('code/')} ({size(e.size)})" for e in biggest)
    problem = f"the code is over this back end's {limit >> 20} MiB, {how}. The biggest: {names}"
    return UsageError(f"{problem}.", where, remedy=f"{_REMEDY}.")
