"""What one agent is told to do. It travels as a JSON file, so no shell touches it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple, TypedDict

FORMAT = 1
BOOT = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "boot.py")
TOKEN_VARIABLE = "PACELINE_TOKEN"
NOTIFY_VARIABLE = "PACELINE_NOTIFY"
MACHINE_VARIABLE = "_PACELINE_MACHINE"
"""The platform's name for the host that a pod runs on."""

# Format 1's keys for `platform_config` and `numbered`.
_PLATFORM_KEY, _NUMBERED_KEY = "posting", "sealed"
# The earliest files of format 1 lack these.
_LATER_KEYS: dict[str, object] = {
    _PLATFORM_KEY: None,
    "framework": "torch",
    "framework_reason": "",
    "epilogue": [],
}

SHORTEST_SECRET = 4  # masking "1" would wreck the output and hide nothing
# A secret's place in a stored config: its name, and which of its `spellings` stood there unless it
# is the first. No argument or variable can hold a NUL of its own.
SECRET_PLACE = re.compile("\0([^\0=]+)(?:=([0-9]+))?\0")
WITH_PLACEHOLDERS = (
    *("command", "env", "setup", "health_check", "on_event"),
    *("resume_from", "resume_args"),
)
"""The options that only the agent reads, so that it can put a secret's value back into them."""

# Exit statuses of an agent that a back end started, besides 0.
FAILED, ORPHANED, DROPPED, DISPLACED = 70, 75, 76, 143

AGENT_KILLED = "the agent was killed"
"""Why a node has left, whose guard is gone."""

SAVE_EVERY = 600.0

UNLIMITED = 10**8
"""As `max_restarts`, where they depend on progress."""


def with_arguments(command: Sequence[str], arguments: Sequence[str]) -> list[str]:
    """The same script or module, with these in place of its own."""
    return [*command[: 2 if command[0] == "-m" else 1], *arguments]


def spellings(secret: str) -> list[str]:
    """Itself, then its lines, and those escaped. Stored placeholders count on this order."""
    found = secret.splitlines()
    for _ in range(2):  # an error file holds JSON of a message, which may hold a repr
        found += [escape(text)[1:-1] for text in found for escape in (repr, json.dumps)]
    return [secret, *found]


def without_secrets(text: str, secrets: Sequence[str], env: Mapping[str, str] = os.environ) -> str:
    """For a file. `AgentConfig.with_secrets` puts their values back."""
    places: dict[str, str] = {}
    for name in secrets:
        for at, spelling in enumerate(spellings(env.get(name, ""))):
            if len(spelling) >= SHORTEST_SECRET and spelling in text:
                places.setdefault(spelling, f"\0{name}={at}\0" if at else f"\0{name}\0")
    if not places or "\0" in text:
        return text
    longest_first = sorted(places, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, longest_first)), lambda x: places[x[0]], text)


class PlatformConfig(NamedTuple):
    """How an agent lives on a platform. Paths are relative to the folder of its config."""

    platform: str
    """The name of its module in `platforms`."""
    workdir: str
    """Empty: stay where the platform starts us."""
    control: str = "control"
    """The file to which the user's commands are appended."""
    counters: str = "counters.json"
    """Where the attempts, restarts and time are kept for an agent that is started again."""
    shares_counters: bool = False
    """All nodes see that one file."""
    private: str = "private.json"
    """The token and the secrets. Empty: they are in the agent's environment."""
    verdict_file: str | None = None
    """The platform's own field for a failure."""
    to_stdout: bool = False
    """The log goes to standard output, for the platform's log service to keep."""
    numbered: bool = False
    """Its lines are numbered, for a log service that reorders or repeats them."""
    announces: bool = False
    """The first node logs its addresses, for the submitter to pass on."""
    retiring: bool = False
    """SIGTERM is no failure to report."""
    links: dict[str, str] = {}  # noqa: RUF012
    """Symbolic links to make, each with its target."""
    linger: float = 0.0
    """For a platform that deletes the nodes that still run, logs and all, once the job is over."""
    abandons: bool = False
    """Exit with `ORPHANED` once the first node is lost, since nothing will bring it back."""
    requeues: bool = False
    """Once all agents have exited, the job is started again, but not on those that were dropped."""
    keeps_dropped_nodes: bool = False
    """One that exited would end the job, or be started again on the same machine."""
    stored_revision: str | None = None
    """Where the platform keeps the newest revision, for a node that starts after it."""
    others: list[str] = []  # noqa: RUF012
    """The addresses of nodes that may be running already, for a first node that has come back."""
    copies_files: bool = False
    """The nodes may share no disk, so they get the files that the job saves on the first."""
    shares_outputs: bool = False
    """They are known to share the output folder, so only the files beside the code are copied."""
    backs_up: bool = False
    """The code's folder ends with the node, and the output folder does not."""
    log_copies: str | None = None
    """A folder that outlives the node, where the platform's own copy of its log does not."""
    expects_probes: bool = False
    """The job's port is called to find out which address leads to it."""
    is_on_users_hosts: bool = False
    """They outlast the job, and each has the job's port to itself."""

    @property
    def meets_on_disk(self) -> bool:
        """The platform does not number the nodes. See `platforms.shared_disk`."""
        return self.platform == "shared_disk"

    @property
    def shares_control(self) -> bool:
        """All nodes read one file of commands, on a shared disk."""
        return self.requeues or self.meets_on_disk


class TorchrunOptions(TypedDict):
    """What torchrun's flags ask for. The other front ends give its defaults."""

    shown: list[int]
    """The local ranks on the console. Empty: all."""
    role: str
    signals: str
    variables: dict[str, str]
    """A configured MASTER_ADDR and MASTER_PORT, in place of the chosen ones."""
    virtual_local_rank: bool
    tee: dict[str, int]
    redirects: dict[str, int]
    prefix: str
    filters: dict[str, list[str]]
    log_dir: str | None


class LauncherBehaviour(NamedTuple):
    """Where the launcher that a front end stands in for treats workers unlike torchrun."""

    gives_ranks: bool = True
    """Otherwise the one worker must not look distributed: it gets no rank and no address."""
    gives_defaults: bool = True
    """torchrun's OMP_NUM_THREADS and TORCH_NCCL_ASYNC_ERROR_HANDLING."""
    substitutes: bool = True
    """`${local_rank}` in the arguments."""
    passes_local_rank: bool = False
    """As `--local_rank=N`, before the script's own arguments."""
    rank_logs: str | None = None
    """A rank's output also goes to this path with the rank and `.log` appended."""


class AgentConfig(NamedTuple):
    run_id: str
    job: str
    """What the nodes of one job have in common."""
    name: str
    """This node's, in messages."""
    host: str
    port: int
    """The coordinator's. 0: any, for a job of one node."""
    coordinates: bool | None
    """None: if this machine owns the address, and no other agent has bound it."""
    node_rank: int | None
    min_nodes: int
    max_nodes: int
    independent: bool
    """Its launcher started this node alone, not the job."""
    platform_config: PlatformConfig | None
    command: list[str]
    """With `python`: what follows the interpreter, `SCRIPT ARGS...` or `-m MODULE ARGS...`."""
    python: str | None
    framework: str
    framework_reason: str
    """Why `auto` chose it; empty if the user did."""
    procs: int | None
    """None: one for each visible accelerator."""
    env: dict[str, str]
    secrets: list[str]
    """Names only. The values are in the agent's environment."""
    setup: str | None
    epilogue: list[str]
    """A command to run once the job is over, with its state as a last argument."""
    cold: bool
    max_restarts: int
    grace: float
    time_limit: float | None
    hang_timeout: float | None
    node_timeout: float
    join_timeout: float
    last_call: float
    torchrun: TorchrunOptions | None
    """Only from a front end: `paceline torchrun`, `accelerate` or `deepspeed`."""
    output_dir: str
    cache_dir: str
    log: str
    """The node's log and its events go to this path with `.log` and `.events` appended."""
    columns: dict[str, int]
    """The width of each output stream that ends on a terminal."""
    held: bool = False
    """For a measurement: get ready, but start no worker until `RELEASE`."""
    dialect: LauncherBehaviour = LauncherBehaviour()
    resume: bool = False
    resume_from: str | None = None
    resume_args: list[str] = []  # noqa: RUF012
    restarts_by_progress: bool = False
    """`--max-restarts auto`."""
    restart_delay: float | None = None
    """None: `auto`."""
    learns_hang_timeout: bool = False
    start_timeout: float | None = None
    must_join_in_time: bool = False
    """The user has chosen `join_timeout`, so it also limits `setup`."""
    health_check: str | None = None
    allows_takeover: bool = False
    """The job can outlive its first node."""
    hold: float | None = None
    fresh: bool = False
    on_divergence: str = "retry"
    save_every: float = SAVE_EVERY
    continues: list[str] = []  # noqa: RUF012
    """The runs that `paceline restart` has continued with this one."""
    back_to: int | None = None
    skip: int = 0
    """Both as in `Course`, for a run that continues another."""
    title: str = ""
    on_event: str | None = None

    def to_json(self) -> dict[str, object]:
        """With no secret's value: the agent takes those from its environment."""
        env = {**os.environ, **self.env}
        config = self._map_texts(lambda text: without_secrets(text, self.secrets, env))
        fields = {"format": FORMAT, **config._asdict(), "dialect": self.dialect._asdict()}
        del fields["platform_config"]
        platform = self.platform_config._asdict() if self.platform_config else None
        if platform:
            platform[_NUMBERED_KEY] = platform.pop("numbered")
        return {**fields, _PLATFORM_KEY: platform}

    def with_secrets(self, env: Mapping[str, str]) -> AgentConfig:
        def spelling(place: re.Match[str]) -> str:
            known = dict(enumerate(spellings(env.get(place[1], ""))))
            return known.get(int(place[2] or 0), "")

        return self._map_texts(lambda text: SECRET_PLACE.sub(spelling, text))

    def _map_texts(self, change: Callable[[str], str]) -> AgentConfig:
        def changed(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: change(text) for name, text in value.items()}
            return list(map(change, value)) if isinstance(value, list) else value and change(value)

        return self._replace(**{name: changed(getattr(self, name)) for name in WITH_PLACEHOLDERS})

    @classmethod
    def read(cls, path: str) -> AgentConfig:
        with open(path, encoding="utf-8") as file:
            fields = {**_LATER_KEYS, **json.load(file)}
        if fields.pop("format") != FORMAT:
            raise ValueError(f"{path} was written by another version of Paceline")
        fields["dialect"] = LauncherBehaviour(**fields.get("dialect", {}))
        platform = fields.pop(_PLATFORM_KEY)
        if platform:
            platform["numbered"] = platform.pop(_NUMBERED_KEY)
        return cls(**fields, platform_config=PlatformConfig(**platform) if platform else None)
