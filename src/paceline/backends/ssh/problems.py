"""Says why a host is of no use, from what ssh printed."""

from __future__ import annotations

import re
import shlex

from paceline.backends.remote import UnreachableError
from paceline.backends.ssh.site import SshSettings

NO_PYTHON, OLD_PYTHON = "paceline: no Python", "paceline: an old Python"

_PYTHON_REMEDY = "Install Python 3.9 or later there, or give its path with --python."
_STARTS = r"ssh: |channel \d+: |kex_exchange|Connection |Timeout, |client_loop: |.*: line \d+: "
_FROM_SSH = re.compile(f"^({_STARTS}).*", re.MULTILINE)


class HostError(UnreachableError):
    def __init__(self, problem: str, remedy: str, needs_the_user: bool = True) -> None:
        """Unless it `needs_the_user`, it may pass by itself."""
        super().__init__(problem, remedy=remedy)
        self.needs_the_user = needs_the_user


def explain(site: SshSettings, name: str, printed: str) -> HostError:
    by_hand = shlex.join(["ssh", *(["-F", site.config] if site.config else []), name])
    if NO_PYTHON in printed:
        return HostError(f"{name} has no Python ({site.pythons[-1]}).", _PYTHON_REMEDY)
    if OLD_PYTHON in printed or "Unknown option: -I" in printed:
        return HostError(f"{name} has a Python older than 3.9.", _PYTHON_REMEDY)
    if changed := re.search(r"Host key for (\S+) has changed|IDENTIFICATION HAS CHANGED", printed):
        which = changed[1] or name
        file = re.search(r"Offending \S+ key in (.*):\d+", printed)
        removal = shlex.join(["ssh-keygen", *(["-f", file[1]] if file else []), "-R", which])
        remedy = f"If you know why, run `{removal}`, and then `{by_hand}`."
        return HostError(f"the key of {name} has changed, or that of its jump host.", remedy)
    if "Host key verification failed" in printed:
        remedy = f"Run `{by_hand}` once, and check the fingerprint."
        return HostError(f"the key of {name} is not known, or that of its jump host.", remedy)
    if denied := re.search(r"(\S+): Permission denied \((.*)\)|Too many authentication", printed):
        asks = re.search("password|keyboard", denied[2] or "")
        problem = f"{name} asks for a password" if asks else f"{name} accepts none of your keys"
        remedy = f"Give it a key with `ssh-copy-id`, or unlock one with `ssh-add`. Try: {by_hand}"
        return HostError(f"{problem} ({denied[1] or 'too many were offered'}).", remedy)
    told = _FROM_SSH.search(printed)
    said = told[0] if told else printed.strip().rpartition("\n")[2] or "no answer"
    problem = f"{name} cannot be reached ({said.strip().removeprefix('ssh: ')[:200]})."
    return HostError(problem, f"Check that it is up, and try: {by_hand}", needs_the_user=False)


def is_throttled(printed: str) -> bool:
    """sshd turns callers away while ten others are logging in, as happens at a jump host."""
    other = re.search("open failed|denied|verification failed|^ssh: ", printed, re.MULTILINE)
    return "kex_exchange_identification" in printed and not other
