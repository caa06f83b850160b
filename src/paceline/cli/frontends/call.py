"""What a front end makes of its command line, and the parts that all make alike."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from paceline.agent.formats.agent_config import LauncherBehaviour, TorchrunOptions
from paceline.agent.frameworks.torch import SIGNALS_TO_HANDLE
from paceline.backends.base import Placement
from paceline.cli.frontends.flags import Flags
from paceline.job.errors import UsageError
from paceline.job.settings import Setting, Settings

DEFAULT_PORT = 29500
MOST_NODES = 100_000
MOST_PROCS = 1024


class LauncherCall(NamedTuple):
    settings: Settings
    placement: Placement
    extras: TorchrunOptions
    dialect: LauncherBehaviour = LauncherBehaviour()
    also_ending: Sequence[int] = ()
    """See `launch.attend`."""
    warnings: Sequence[str] = ()

    def with_variables(self, variables: Mapping[str, str]) -> LauncherCall:
        """As the job's `env`, they hold for the node's life, so the warm template has them too."""
        earlier = self.settings.get("env", Setting({}, "")).value
        assert isinstance(earlier, dict)
        env = Setting({**variables, **earlier}, "")
        return self._replace(settings={**self.settings, "env": env})


def script_settings(flags: Flags) -> Settings:
    """What to run, from the script and the switches `module` and `no_python`."""
    if not flags.command:
        raise UsageError(f"no script was named. Try: {flags.syntax.example}")
    command = flags.command
    if flags.is_on("module"):
        if flags.is_on("no_python"):
            other = flags.setting("no_python").where
            flags.refuse(
                "module", f"this option runs Python, and {other} does not. Drop one of them."
            )
        command = ("-m", *command)
    return {
        "command": Setting(command, ""),
        "no_python": flags.setting("no_python"),
        "framework": Setting("torch", ""),
    }


def only_node(job: str | None = None) -> Placement:
    return Placement(str(uuid.uuid4()) if job is None else job, "127.0.0.1", 0, True, 0)


def plain_extras() -> TorchrunOptions:
    """Those of a torchrun with no flags."""
    return TorchrunOptions(
        shown=[],
        role="default",
        signals=SIGNALS_TO_HANDLE,
        variables={},
        virtual_local_rank=False,
        tee={},
        redirects={},
        prefix="[${role_name}${local_rank}]:",
        filters={"stdout": [], "stderr": []},
        log_dir=None,
    )
