"""Reads torchrun's command line and `PET_*` variables into a job and its placement."""

from __future__ import annotations

import os
import re
import signal
import sys
import tempfile
import uuid

from paceline.agent.formats.agent_config import TorchrunOptions
from paceline.agent.formats.commands import PASSED_ON
from paceline.agent.frameworks.torch import SIGNALS_TO_HANDLE
from paceline.agent.system import devices
from paceline.backends.base import Placement
from paceline.cli.completion import SHELLS, completion_script
from paceline.cli.frontends.call import (
    DEFAULT_PORT,
    MOST_PROCS,
    LauncherCall,
    only_node,
    plain_extras,
    script_settings,
)
from paceline.cli.frontends.flags import Flags, LauncherOption, Syntax
from paceline.job import values
from paceline.job.errors import quote
from paceline.job.settings import Setting, Settings

_C10D_PORT = 29400
_BINDINGS = ("node", "socket", "exclusive", "core-complex")
_NO_VARIABLE = ("logs_specs", "numa_binding", "print_completion")

_OPTIONS = (
    LauncherOption("--nnodes", "1:1", "The number of nodes, as N or MIN:MAX."),
    LauncherOption(
        "--nproc-per-node",
        "1",
        "The number of workers on each node. It can also be cpu, gpu or auto.",
    ),
    LauncherOption("--rdzv-backend", "static", "How the nodes find each other: static or c10d."),
    LauncherOption("--rdzv-endpoint", "", "The address of the first node, as HOST[:PORT]."),
    LauncherOption("--rdzv-id", "none", "The job's id, which must be the same on all nodes."),
    LauncherOption("--rdzv-conf", "", "Settings for finding the nodes, as KEY=VALUE,KEY=VALUE."),
    LauncherOption("--standalone", False, "Run on one node, with a free port."),
    LauncherOption(
        "--max-restarts",
        "0",
        "How many times the job is restarted, counted over all nodes. It can also be auto.",
    ),
    LauncherOption(
        "--monitor-interval", "0.1", "This has no effect, since Paceline notices an exit at once."
    ),
    LauncherOption(
        "--start-method", "spawn", "This has no effect, since Paceline has its own warm start."
    ),
    LauncherOption(
        "--event-log-handler", "null", "This has no effect, since events are always stored."
    ),
    LauncherOption("--role", "default", "The value of ROLE_NAME."),
    LauncherOption("--module", False, "Run a module in place of a script.", ("-m",)),
    LauncherOption("--no-python", False, "Run a program in place of a Python script."),
    LauncherOption("--run-path", False, "Run a script, which is also the default."),
    LauncherOption("--log-dir", None, "The folder for the workers' log files."),
    LauncherOption(
        "--redirects",
        "0",
        "Send output only to files: 1 for stdout, 2 for stderr, 3 for both, or by local rank as "
        "in 0:1,1:2.",
        ("-r",),
    ),
    LauncherOption(
        "--tee",
        "0",
        "Send output to files and to the console. The values are those of --redirects.",
        ("-t",),
    ),
    LauncherOption(
        "--log-line-prefix-template",
        "",
        "The label of the lines that --tee shows, such as '${hostname}:'.",
    ),
    LauncherOption("--local-ranks-filter", "", "Show the output of these local ranks only."),
    LauncherOption(
        "--duplicate-stdout-filters",
        "",
        "Copy the lines of --tee's standard output that hold these words to a file.",
    ),
    LauncherOption(
        "--duplicate-stderr-filters",
        "",
        "Copy the lines of --tee's standard error that hold these words to a file.",
    ),
    LauncherOption("--node-rank", "0", "This is used only with --rdzv-backend static."),
    LauncherOption("--master-addr", "127.0.0.1", "This is used only with --rdzv-backend static."),
    LauncherOption("--master-port", None, "This is used only with --rdzv-backend static."),
    LauncherOption(
        "--local-addr",
        None,
        "This has no effect, since Paceline takes addresses from the connections.",
    ),
    LauncherOption("--logs-specs", "default", "Only the value default is supported."),
    LauncherOption(
        "--numa-binding",
        None,
        "The job runs with a warning, and its workers are not bound to cores.",
    ),
    LauncherOption("--signals-to-handle", SIGNALS_TO_HANDLE, "The signals that end this node."),
    LauncherOption(
        "--shutdown-timeout", None, "The seconds that workers get between SIGTERM and SIGKILL."
    ),
    LauncherOption(
        "--exit-barrier-timeout",
        None,
        "This has no effect, since a node stays until the job is over.",
    ),
    LauncherOption(
        "--virtual-local-rank", False, "Give each worker LOCAL_RANK=0 and only its own GPU."
    ),
    LauncherOption(
        "--print-completion", None, "Print Paceline's tab completion for bash, zsh or fish."
    ),
)
SYNTAX = Syntax("torchrun", _OPTIONS, "--standalone --nproc-per-node 4 train.py")


def translate(arguments: list[str]) -> LauncherCall:
    flags = SYNTAX.parse(arguments)
    if "print_completion" in flags.given:
        print(completion_script(flags.read("print_completion", values.one_of(SHELLS, "shell"))))
        sys.exit(0)
    return call_for(flags)


def call_for(flags: Flags) -> LauncherCall:
    flags.fill_in(_variables())
    if flags.is_on("run_path"):  # it wins over these two
        flags.given.pop("module", None)
        flags.given.pop("no_python", None)
    _check_for_the_unsupported(flags)
    conf = flags.read("rdzv_conf", _rendezvous_settings)
    nodes = flags.read("nnodes", values.node_range)
    is_counted_there = flags.is_remote and flags.text("nproc_per_node") in ("auto", "gpu")
    procs = 0 if is_counted_there else flags.read("nproc_per_node", _procs)
    placement, configured = _placement(flags, conf, nodes.max)
    ending = flags.read("signals_to_handle", _signals)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if flags.is_on("virtual_local_rank") and visible and len(visible.split(",")) < procs:
        flags.refuse("virtual_local_rank", "CUDA_VISIBLE_DEVICES has too few devices. List more.")
    return LauncherCall(
        settings={**_job_settings(flags, conf, procs), **script_settings(flags), **flags.own()},
        placement=placement,
        extras=_extras(flags, placement.job, configured),
        also_ending=[number for number in ending if number in PASSED_ON],
        warnings=flags.warnings,
    )


def _variables() -> Settings:
    variables = {name: f"PET_{name.upper()}" for name in SYNTAX.options if name not in _NO_VARIABLE}
    return {name: Setting(os.environ[x], x) for name, x in variables.items() if x in os.environ}


def _check_for_the_unsupported(flags: Flags) -> None:
    backend = flags.text("rdzv_backend")
    if backend not in ("static", "c10d") and not flags.is_on("standalone"):
        problem = f"{quote(backend)} is not supported: the first node coordinates. Use c10d."
        flags.refuse("rdzv_backend", problem)
    if flags.text("logs_specs") != "default":
        flags.refuse("logs_specs", "torchrun's plug-ins cannot be loaded here. Drop it.")
    if "numa_binding" in flags.given:
        flags.read("numa_binding", values.one_of(_BINDINGS, "binding"))
        remedy = "If that costs speed, call os.sched_setaffinity in the script"
        flags.warn("numa_binding", f"the workers are not bound to cores. {remedy}")


def _job_settings(flags: Flags, conf: dict[str, str], procs: int) -> Settings:
    settings = {
        "nodes": flags.setting("nnodes"),
        "procs": Setting(procs or "auto", flags.setting("nproc_per_node").where),
        "python": Setting(os.environ.get("PYTHON_EXEC"), "PYTHON_EXEC"),
        "grace": flags.setting("shutdown_timeout"),
    }
    if flags.is_remote:  # the list of hosts says what the flags do not
        for ours, theirs in (("nodes", "nnodes"), ("procs", "nproc_per_node")):
            if theirs not in flags.given:
                del settings[ours]
    if settings["grace"].value is None:
        variable = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
        settings["grace"] = Setting(os.environ.get(variable), variable)
    where = flags.setting("rdzv_conf").where
    settings["join_timeout"] = Setting(conf.get("join_timeout", conf.get("timeout")), where)
    if conf.keys() & {"keep_alive_interval", "keep_alive_max_attempt"}:
        period, misses = conf.get("keep_alive_interval", 5), conf.get("keep_alive_max_attempt", 3)
        settings["node_timeout"] = Setting(int(period) * int(misses), where)
    return {name: setting for name, setting in settings.items() if setting.value is not None}


def _extras(flags: Flags, job: str, configured: dict[str, str]) -> TorchrunOptions:
    tee, redirects = (flags.read(name, _streams) for name in ("tee", "redirects"))
    has_files = any([*tee.values(), *redirects.values()])
    shown = None
    if flags.text("local_ranks_filter"):
        shown = flags.read("local_ranks_filter", values.ranks)
    return TorchrunOptions(
        shown=list(shown or ()),
        role=flags.text("role"),
        signals=flags.text("signals_to_handle"),
        variables=configured,
        virtual_local_rank=flags.is_on("virtual_local_rank"),
        tee=tee,
        redirects=redirects,
        prefix=flags.text("log_line_prefix_template")
        or os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
        or plain_extras()["prefix"],
        filters={x: _words(flags.text(f"duplicate_{x}_filters")) for x in ("stdout", "stderr")},
        log_dir=_log_dir(flags.text("log_dir"), job, has_files),
    )


def _placement(flags: Flags, conf: dict[str, str], most: int) -> tuple[Placement, dict[str, str]]:
    """Also the variables that a lone node's workers get as configured."""
    static, endpoint = flags.text("rdzv_backend") == "static", flags.text("rdzv_endpoint")
    if flags.is_remote:
        return only_node(), {}
    if flags.is_on("standalone"):
        if most > 1:
            flags.refuse("standalone", "this option means one node. Drop it, or drop --nnodes.")
        return only_node(), {}
    if static and most == 1 and not endpoint and not flags.text("master_port"):
        return only_node(), {}
    if endpoint or not static:
        default = None if static else _C10D_PORT
        host, port = flags.read(
            "rdzv_endpoint", lambda e: values.endpoint(e or "localhost", default)
        )
    else:
        host = flags.read("master_addr", values.filled).strip("[]")
        port = flags.read("master_port", lambda p: values.count(p or DEFAULT_PORT, 0, 65535))
    job = flags.text("rdzv_id")
    if most == 1:
        configured = {"MASTER_ADDR": host, "MASTER_PORT": str(port)} if static and port else {}
        return only_node(job), configured
    if port == 0:
        flags.refuse("rdzv_endpoint", "the other nodes cannot know port 0. Name a port.")
    if static:
        rank = flags.count("node_rank", 0, most - 1)
        return Placement(job, host, port, rank == 0, rank), {}
    is_host = None
    if "is_host" in conf:
        is_host = flags.read("rdzv_conf", lambda _: values.switch(conf["is_host"]))
    return Placement(job, host, port, is_host, None, float(conf.get("last_call_timeout", 1))), {}


def _procs(value: str) -> int:
    if value not in ("auto", "cpu", "gpu", "xpu"):
        return values.count(value, 1, MOST_PROCS, ", cpu, gpu or auto")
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


def _log_dir(base: str, job: str, has_files: bool) -> str | None:
    if base == os.devnull or not (base or has_files):
        return None
    suffix = uuid.uuid4().hex[:8]
    base = base or os.path.join(tempfile.gettempdir(), f"torchelastic_{suffix}")
    return os.path.abspath(os.path.join(base, f"{job.replace(os.sep, '_')}_{suffix}"))
