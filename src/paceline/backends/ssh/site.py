"""The hosts of a run, and how to reach them."""

import os
import posixpath
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from paceline.agent.formats import codec
from paceline.backends.base import PlanContext
from paceline.job.errors import UsageError, quote
from paceline.job.hosts import Host

if TYPE_CHECKING:
    from paceline.job.spec import Job

MOST_HOSTS = 256

_FOLDER = "~/.paceline"
# ssh hands a name to a shell, in a ProxyCommand.
_NAME = re.compile(
    r"(ssh://)?([\w.+][\w.+@-]*@)?(\w[\w.%:-]*|:[:\w]+|\[[\w:%]+\](:\d+)?)", re.ASCII
)
_OF_THE_SYSTEM = ("/usr/", "/bin/")


@codec.stored_as("site")
class SshSettings(NamedTuple):
    hosts: list[Host]
    """Each is the node of its place in the list."""
    config: str
    """For `ssh -F`. Empty: the user's own."""
    folder: str
    """Where runs live on a host."""
    pythons: list[str]
    """A host uses the first that it has."""
    cwd: str
    """Where the user typed the command. An SSH config may hold relative paths."""


parse = codec.parser(SshSettings)


def of(job: "Job", context: PlanContext) -> SshSettings:
    where = context.origins.get("option", "")
    if not (context.dry or shutil.which("ssh")):
        raise UsageError("there is no ssh on the PATH.", remedy="Install OpenSSH's client.")
    config = job.option.get("config", "")
    if config:
        config = os.path.abspath(os.path.expanduser(config))
        if not os.path.exists(config) or os.path.isdir(config):
            problem = f"there is no file {quote(job.option['config'])}."
            raise UsageError(problem, where, remedy="Name an SSH config, or drop -o config.")
    folder = job.option.get("folder") or _FOLDER
    return SshSettings(_hosts(job, context), config, folder, _pythons(job, context), os.getcwd())


def below(home: str, path: str) -> str:
    """On a host, a relative path begins at the home folder, as it does for scp."""
    return posixpath.normpath(posixpath.join(home, re.sub(r"^~(/+|$)", "", path)))


def _hosts(job: "Job", context: PlanContext) -> list[Host]:
    from paceline.job import hostfile

    given = [key for key in ("hosts", "hostfile") if key in job.option]
    where = context.origins.get("option", "")
    listed: Sequence[Host] = context.placement.hosts if context.placement else ()
    if len(given) + bool(listed) > 1:
        raise UsageError("the hosts are named twice.", where, remedy="Keep one of the lists.")
    if given == ["hosts"]:
        names = re.findall(r"[^\s,]+", job.option["hosts"])
        if twice := [name for at, name in enumerate(names[:MOST_HOSTS]) if name in names[:at]]:
            raise UsageError(f"{quote(twice[0])} is listed twice.", where, remedy="Remove one.")
        listed = [Host(name) for name in names]
    elif given:
        where = os.path.expanduser(job.option["hostfile"])
        listed = [Host(name, slots) for name, slots in hostfile.read(Path(where)).items()]
    if not listed:
        raise UsageError("no host was named.", remedy="Add -o hosts=a,b or -o hostfile=FILE.")
    if len(listed) > MOST_HOSTS:
        raise UsageError(
            f"a job over SSH can have {MOST_HOSTS} hosts at most.", where, remedy="Use a scheduler."
        )
    for host in listed:
        _check_the_name(host.name, where)
    return list(listed)


def _check_the_name(name: str, where: str) -> None:
    if len(name) > 255 or not _NAME.fullmatch(name):
        raise UsageError(
            f"{quote(name)} is not a host name.", where, remedy="Write HOST or USER@HOST."
        )
    if name.count(":") == 1 and not name.startswith("ssh://"):
        remedy = f"For a port, write ssh://{name}. For slots, write HOST slots=N in a hostfile."
        raise UsageError(f"{quote(name)} is not a host name.", where, remedy=remedy)


def _pythons(job: "Job", context: PlanContext) -> list[str]:
    """Hosts that share a disk with this machine, or were set up alike, have its environment."""
    from paceline.backends import local_checks

    if job.python and "\n" in job.python:
        raise UsageError("this is not a path.", context.origins.get("python", ""), "Check it.")
    if job.python:
        return [job.python]
    own = local_checks.choose_python(job, "")
    return ["python3"] if own.startswith(_OF_THE_SYSTEM) else [own, "python3"]
