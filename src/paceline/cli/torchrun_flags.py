"""Reads torchrun's command line and `PET_*` variables into a job and its placement."""

from __future__ import annotations

import argparse
import os
import re
import signal
import tempfile
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

from paceline.agent import devices
from paceline.agent.frameworks.torch import SIGNALS_TO_HANDLE
from paceline.agent.orders import PASSED_ON
from paceline.backends.base import Placement
from paceline.job import values
from paceline.job.errors import UsageError, quote
from paceline.job.settings import Setting, Settings

T = TypeVar("T")

_STATIC_PORT, _C10D_PORT = 29500, 29400
_PREFIX = "[${role_name}${local_rank}]:"

# Each option's default and help. A default of False makes it a switch.
_OPTIONS: dict[str, tuple[str | bool | None, str]] = {
    "nnodes": ("1:1", "N or MIN:MAX"),
    "nproc-per-node": ("1", "a number, cpu, gpu or auto"),
    "rdzv-backend": ("static", "static or c10d"),
    "rdzv-endpoint": ("", "the coordinator's HOST[:PORT]"),
    "rdzv-id": ("none", "the job's id"),
    "rdzv-conf": ("", "KEY=VALUE,..."),
    "standalone": (False, "one node, on a free port"),
    "max-restarts": ("0", "for the whole job"),
    "monitor-interval": ("0.1", "not needed: exits are noticed at once"),
    "start-method": ("spawn", "not needed: see the warm start"),
    "event-log-handler": ("null", "not needed: events are always stored"),
    "role": ("default", "ROLE_NAME"),
    "module": (False, "run a module"),
    "no-python": (False, "run a program"),
    "run-path": (False, "run a script, as by default"),
    "log-dir": (None, "the base of the log tree"),
    "redirects": ("0", "to files only: 1 stdout, 2 stderr, 3 both, or 0:1,1:2"),
    "tee": ("0", "to files and the console"),
    "local-ranks-filter": ("", "the local ranks to show"),
    "duplicate-stdout-filters": ("", "copy teed lines with these words to filtered_stdout.log"),
    "duplicate-stderr-filters": ("", "the same for standard error"),
    "node-rank": ("0", "static only"),
    "master-addr": ("127.0.0.1", "static only"),
    "master-port": (None, "static only"),
    "local-addr": (None, "not needed: addresses come from the connections"),
    "logs-specs": (None, "default only"),
    "numa-binding": (None, "not supported"),
    "signals-to-handle": (SIGNALS_TO_HANDLE, "signals that end this node"),
    "shutdown-timeout": (None, "seconds from SIGTERM to SIGKILL"),
    "virtual-local-rank": (False, "LOCAL_RANK=0 and one device for each worker"),
    "hang-timeout": (None, "Paceline's own: fail an attempt after this long with no progress"),
    "cold": (False, "Paceline's own: no warm start"),
}
_SHORT = {"module": "-m", "redirects": "-r", "tee": "-t"}
_NO_VARIABLE = ("logs-specs", "numa-binding")


class Call(NamedTuple):
    settings: Settings
    placement: Placement
    extras: dict[str, Any]
    also_ending: list[int]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See: paceline torchrun --help")


class _Flags:
    def __init__(self, arguments: list[str]) -> None:
        parser = _Parser(
            prog="paceline torchrun",
            usage="%(prog)s [OPTIONS] SCRIPT [ARGS...]",
            epilog="Example:\n  paceline torchrun --standalone --nproc-per-node 4 train.py",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        for name, (default, help) in _OPTIONS.items():
            spellings = [*_SHORT.get(name, "").split(), f"--{name}", f"--{name.replace('-', '_')}"]
            action = "store_true" if default is False else "store"
            parser.add_argument(
                *dict.fromkeys(spellings), dest=name, action=action, default=None, help=help
            )
        start = _script_position(arguments)
        self._given = vars(parser.parse_args([word for word in arguments[:start] if word != "--"]))
        self.command = tuple(arguments[start:])

    def setting(self, name: str) -> Setting:
        """The command line wins over the variable."""
        variable = "PET_" + name.upper().replace("-", "_")
        if self._given[name] is None and variable in os.environ and name not in _NO_VARIABLE:
            return Setting(os.environ[variable], variable)
        given = self._given[name]
        return Setting(_OPTIONS[name][0] if given is None else given, f"--{name}")

    def __getitem__(self, name: str) -> Any:
        if _OPTIONS[name][0] is False:
            return self.read(name, values.switch)
        return self.setting(name).value

    def read(self, name: str, reader: Callable[[Any], T]) -> T:
        try:
            return reader(self.setting(name).value)
        except ValueError as error:
            self.refuse(name, str(error))

    def refuse(self, name: str, problem: str) -> NoReturn:
        raise UsageError(problem, self.setting(name).where) from None


def _script_position(arguments: list[str]) -> int:
    """Found by hand, since argparse would trip over the script's own flags."""
    switches = [f"--{name}" for name, (default, _) in _OPTIONS.items() if default is False]
    at = 0
    while at < len(arguments) and arguments[at].startswith("-"):
        word = arguments[at].replace("_", "-")
        if word == "--":
            return at + 1
        alone = word in ("-m", "-h", "--help") or any(s.startswith(word) for s in switches)
        attached = "=" in word or (not word.startswith("--") and len(word) > 2)
        at += 1 if alone or attached else 2
    return at


def translate(arguments: list[str]) -> Call:
    flags = _Flags(arguments)
    _refuse_the_unsupported(flags)
    conf = flags.read("rdzv-conf", _rendezvous_settings)
    nodes = flags.read("nnodes", values.node_range)
    settings = _job_settings(flags, conf)
    placement, variables = _placement(flags, conf, nodes.max)
    tee, redirects = (flags.read(name, _streams) for name in ("tee", "redirects"))
    ending = flags.read("signals-to-handle", _signals)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    procs = flags.read("nproc-per-node", _procs)
    if flags["virtual-local-rank"] and visible and len(visible.split(",")) < procs:
        flags.refuse("virtual-local-rank", "CUDA_VISIBLE_DEVICES has too few devices. List more.")
    shown = flags.read("local-ranks-filter", values.ranks) if flags["local-ranks-filter"] else ()
    extras = {
        "shown": list(shown or ()),
        "role": flags["role"],
        "signals": flags["signals-to-handle"],
        "variables": variables,
        "virtual_local_rank": flags["virtual-local-rank"],
        "tee": tee,
        "redirects": redirects,
        "prefix": os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or _PREFIX,
        "filters": {s: _words(flags[f"duplicate-{s}-filters"]) for s in ("stdout", "stderr")},
        "log_dir": _log_dir(
            flags["log-dir"], placement.job, any([*tee.values(), *redirects.values()])
        ),
    }
    also_ending = [number for number in ending if number in PASSED_ON]
    return Call(settings, placement._replace(torchrun=extras), extras, also_ending)


def _refuse_the_unsupported(flags: _Flags) -> None:
    backend = flags["rdzv-backend"]
    if backend not in ("static", "c10d") and not flags["standalone"]:
        problem = f"{quote(backend)} is not supported: the first node coordinates. Use c10d."
        flags.refuse("rdzv-backend", problem)
    if flags["numa-binding"]:
        flags.refuse("numa-binding", "this is not supported. Drop it, or bind in the script.")
    if flags["logs-specs"] not in (None, "default"):
        flags.refuse("logs-specs", "torchrun's plug-ins cannot be loaded here. Drop it.")
    if flags["module"] and flags["no-python"] and not flags["run-path"]:
        flags.refuse("module", "this runs Python, and --no-python does not. Drop one of them.")


def _job_settings(flags: _Flags, conf: dict[str, str]) -> Settings:
    settings = {
        "nodes": flags.setting("nnodes"),
        "procs": Setting(flags.read("nproc-per-node", _procs), "--nproc-per-node"),
        "framework": Setting("torch", ""),
        "max_restarts": flags.setting("max-restarts"),
        "cold": flags.setting("cold"),
        "hang_timeout": flags.setting("hang-timeout"),
        "no_python": Setting(flags["no-python"] and not flags["run-path"], "--no-python"),
        "python": Setting(os.environ.get("PYTHON_EXEC"), "PYTHON_EXEC"),
        "grace": flags.setting("shutdown-timeout"),
        "join_timeout": Setting(conf.get("join_timeout", conf.get("timeout")), "--rdzv-conf"),
    }
    if settings["grace"].value is None:
        variable = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
        settings["grace"] = Setting(os.environ.get(variable), variable)
    if conf.keys() & {"keep_alive_interval", "keep_alive_max_attempt"}:
        silence = int(conf.get("keep_alive_interval", 5)) * int(
            conf.get("keep_alive_max_attempt", 3)
        )
        settings["node_timeout"] = Setting(silence, "--rdzv-conf")
    if flags.command:
        as_module = flags["module"] and not flags["run-path"]
        settings["command"] = Setting((*["-m"] * as_module, *flags.command), "")
    return {name: setting for name, setting in settings.items() if setting.value is not None}


def _placement(flags: _Flags, conf: dict[str, str], most: int) -> tuple[Placement, dict[str, str]]:
    """Also the variables that a lone node's workers get as configured."""
    static, endpoint = flags["rdzv-backend"] == "static", flags["rdzv-endpoint"]
    if flags["standalone"] and most > 1:
        flags.refuse("standalone", "this means one node. Drop it, or --nnodes.")
    if flags["standalone"] or (static and most == 1 and not endpoint and not flags["master-port"]):
        return Placement(str(uuid.uuid4()), "127.0.0.1", 0, True, 0), {}
    if endpoint or not static:
        default = None if static else _C10D_PORT
        host, port = flags.read(
            "rdzv-endpoint", lambda e: values.endpoint(e or "localhost", default)
        )
    else:
        host = flags.read("master-addr", values.filled).strip("[]")
        port = flags.read("master-port", lambda p: values.count(p or _STATIC_PORT, 0, 65535))
    job = flags["rdzv-id"]
    if most == 1:
        configured = {"MASTER_ADDR": host, "MASTER_PORT": str(port)} if static and port else {}
        return Placement(job, "127.0.0.1", 0, True, 0), configured
    if port == 0:
        flags.refuse("rdzv-endpoint", "the other nodes cannot know port 0. Name a port.")
    if static:
        rank = flags.read("node-rank", lambda value: values.count(value, 0, most - 1))
        return Placement(job, host, port, rank == 0, rank), {}
    is_host = (
        flags.read("rdzv-conf", lambda _: values.switch(conf["is_host"]))
        if "is_host" in conf
        else None
    )
    return Placement(job, host, port, is_host, None, float(conf.get("last_call_timeout", 1))), {}


def _procs(value: str) -> int:
    if value not in ("auto", "cpu", "gpu", "xpu"):
        return values.count(value, 1, 1024, ", cpu, gpu or auto")
    found = 0 if value == "cpu" else len(devices.visible(os.environ).ids)
    if value == "xpu" or (value == "gpu" and not found):
        raise ValueError(f"no {value.upper()} was found. Give a number.")
    return found or devices.cores()


def _rendezvous_settings(text: str) -> dict[str, str]:
    conf = {}
    for pair in filter(None, map(str.strip, text.split(","))):
        key, _, value = map(str.strip, pair.partition("="))
        if not (key and value):
            raise ValueError(f"got {quote(pair)}. Write KEY=VALUE.")
        if key.endswith(("timeout", "interval", "attempt")):
            values.count(value, 0, 10**8, f" for {key}")
        conf[key] = value
    if conf.get("store_type", "tcp") != "tcp":
        raise ValueError("store_type=file is not supported. Give --rdzv-endpoint HOST:PORT.")
    return conf


def _streams(text: str) -> dict[str, int]:
    if re.fullmatch(r"[0-3]", text):
        return {"*": int(text)}
    if not re.fullmatch(r"\d{1,4}:[0-3](,\d{1,4}:[0-3])*", text):
        raise ValueError(f"got {quote(text)}. Give 0 to 3, or one for each local rank: 0:1,1:2.")
    return {str(int(pair[:-2])): int(pair[-1]) for pair in text.split(",")}


def _signals(text: str) -> list[int]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    for name in names:
        if name not in (*SIGNALS_TO_HANDLE.split(","), "SIGUSR1", "SIGUSR2"):
            raise ValueError(
                f"{quote(name)} is not handled. Choose from the default and SIGUSR1/2."
            )
    return [signal.Signals[name] for name in names]


def _words(text: str) -> list[str]:
    """Split at commas, where two in a row stand for one."""
    return [word.replace(",,", ",") for word in re.findall(r"(?:,,|[^,])+", text)]


def _log_dir(base: str | None, job: str, has_files: bool) -> str | None:
    if base == os.devnull or not (base or has_files):
        return None
    suffix = uuid.uuid4().hex[:8]
    base = base or os.path.join(tempfile.gettempdir(), f"torchelastic_{suffix}")
    return os.path.abspath(os.path.join(base, f"{job.replace(os.sep, '_')}_{suffix}"))
