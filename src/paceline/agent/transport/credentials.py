"""What a node can prove: that it knows the token, or else that it runs the job's script."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..formats import protocol

if TYPE_CHECKING:
    from .script_versions import ScriptVersions

_HALF = 32  # of a proof's hexadecimal digits


class Key(NamedTuple):
    secret: str
    is_full: bool
    """It admits a node to a job that is training. The script alone does not."""


class Credentials:
    def __init__(
        self, token: str | None, script: ScriptVersions | None = None, job_id: str = ""
    ) -> None:
        """`script` counts only where there is no token."""
        self.token = token
        self.job_id = job_id
        """The same on all nodes once they are admitted, however each spells the job's address."""
        self._script = script
        arguments = ascii(script.arguments if script else [])
        self._own_arguments = self._jobs_arguments = protocol.proof("", "", arguments)[:_HALF]
        self._membership = os.urandom(_HALF // 2).hex()
        """Lets a node back in that was admitted once, whatever has been edited since."""

    def secret(self) -> str:
        """What all admitted nodes know, and nobody else."""
        return self._membership if self.token is None else self.token

    def offer(self, role: str, challenge: str) -> list[str]:
        return [protocol.proof(key.secret, role, challenge) for key in self._keys()]

    def match(self, proofs: Sequence[str], role: str, challenge: str) -> Key | None:
        """The best key that the other side has too."""
        for key in self._keys():
            if any(protocol.proves(proof, key.secret, role, challenge) for proof in proofs):
                return key
        return None

    def seal(self, key: Key, challenge: str) -> str:
        """What a node that is admitted with that key needs, to come back or to take over."""
        return _masked(self._membership + self._jobs_arguments, key, challenge)

    def adopt(self, welcome: protocol.Welcome, key: Key, challenge: str) -> None:
        with contextlib.suppress(ValueError):
            opened = _masked(welcome.sealed, key, challenge)
            self._membership, self._jobs_arguments = opened[:_HALF], opened[_HALF:]
        self.job_id = welcome.job_id

    def _keys(self) -> list[Key]:
        if self.token is not None:
            return [Key(self.token, True)]
        scripts = self._script.digests() if self._script else []
        arguments = dict.fromkeys([self._jobs_arguments, self._own_arguments])
        return [
            Key(self._membership, True),
            *(Key(script + words, True) for script in scripts for words in arguments),
            *(Key(script, False) for script in scripts),
        ]


def _masked(digits: str, key: Key, challenge: str) -> str:
    """It is its own inverse."""
    mask = protocol.proof(key.secret, "mask", challenge)
    return f"{int(digits, 16) ^ int(mask, 16):0{2 * _HALF}x}"
