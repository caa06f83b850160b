"""Reads the `deepspeed` launcher's command line into a job, or into one node of it."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path

from paceline.agent.formats.agent_config import LauncherBehaviour
from paceline.agent.logs.torchrun_logs import STREAM_BITS
from paceline.agent.system import devices, network
from paceline.backends import planning
from paceline.backends.base import Placement
from paceline.cli.frontends import hostfile, machine
from paceline.cli.frontends.call import (
    DEFAULT_PORT,
    MOST_NODES,
    MOST_PROCS,
    LauncherCall,
    only_node,
    plain_extras,
    script_settings,
)
from paceline.cli.frontends.flags import Flags, LauncherOption, Syntax
from paceline.cli.frontends.hostfile import Hosts
from paceline.job import values
from paceline.job.errors import quote
from paceline.job.hosts import Host
from paceline.job.settings import Setting

_HERE = "localhost"
_OUR_SSH = "This has no effect, since Paceline runs ssh itself."
_REFUSED = {
    "autotuning": "the autotuner starts jobs itself. Tune with deepspeed, then run here.",
    "save_pid": "no such file is written. Drop it, and end the job with `paceline stop`.",
}

_OPTIONS = (
    LauncherOption(
        "--hostfile", "/job/hostfile", "A file with a line HOST slots=N for each machine.", ("-H",)
    ),
    LauncherOption("--include", "", "The GPUs to use, such as localhost:0,2.", ("-i",)),
    LauncherOption("--exclude", "", "The GPUs to leave out, such as localhost:1.", ("-e",)),
    LauncherOption("--num_nodes", "-1", "Use only this many of the hostfile's first hosts."),
    LauncherOption(
        "--num_gpus", "-1", "The number of workers on each node.", ("--num_accelerators",)
    ),
    LauncherOption(
        "--master_addr", "", "The address of the first node. Default: the hostfile's first host."
    ),
    LauncherOption(
        "--master_port",
        str(DEFAULT_PORT),
        "The first machine's port. A job on one machine takes a free port by default.",
    ),
    LauncherOption(
        "--no_ssh",
        False,
        "Start only this machine's workers. Run the command on each machine yourself.",
    ),
    LauncherOption("--node_rank", "-1", "This machine's place in the hostfile, counted from 0."),
    LauncherOption("--module", False, "Run a module in place of a script."),
    LauncherOption("--no_python", False, "Run a program in place of a Python script."),
    LauncherOption(
        "--no_local_rank", False, "Do not pass the local rank to the script as an argument."
    ),
    LauncherOption(
        "--enable_each_rank_log", "None", "Also write each rank's output to a file in this folder."
    ),
    LauncherOption(
        "--bind_cores_to_rank",
        False,
        "Divide the threads among the workers. They are not bound to cores.",
    ),
    LauncherOption("--bind_core_list", None, "The cores whose threads are divided, such as 0-3,8."),
    LauncherOption(
        "--log_level",
        "info",
        "This has no effect, since it is for the deepspeed launcher's own log.",
    ),
    LauncherOption(
        "--quiet",
        False,
        "This has no effect, since it is for the deepspeed launcher's own log.",
        ("-q",),
    ),
    LauncherOption("--launcher", "pdsh", _OUR_SSH),
    LauncherOption("--launcher_args", "", _OUR_SSH),
    LauncherOption("--no_ssh_check", False, _OUR_SSH),
    LauncherOption("--ssh_port", None, "The hosts' SSH port."),
    LauncherOption("--venv_script", None, "This is not supported over SSH. Use --python instead."),
    LauncherOption("--force_multi", False, "Use SSH even if the only host is this machine."),
    LauncherOption("--autotuning", None, "This is not supported."),
    LauncherOption("--save_pid", False, "This is not supported."),
)
SYNTAX = Syntax("deepspeed", _OPTIONS, "--num_gpus 4 --max-restarts 3 train.py --deepspeed")


def translate(arguments: list[str]) -> LauncherCall:
    return call_for(SYNTAX.parse(arguments))


def call_for(flags: Flags) -> LauncherCall:
    for name, problem in _REFUSED.items():
        if name in flags.given:
            flags.refuse(name, problem)
    script = script_settings(flags)
    listed = _listed_hosts(flags)
    hosts = _narrow(flags, listed or _this_machine(flags))
    dialect = LauncherBehaviour(
        gives_defaults=False,
        substitutes=False,
        passes_local_rank=not flags.is_on("no_local_rank"),
        rank_logs=_rank_logs(flags),
    )
    placement, extras = only_node(), plain_extras()
    if dialect.rank_logs:
        extras["redirects"] = {"*": sum(STREAM_BITS.values())}
    if _needs_ssh(flags, hosts):
        call = LauncherCall(
            {**script, **flags.own()}, placement, extras, dialect, warnings=flags.warnings
        )
        return _over_ssh(flags, hosts if listed else {}, call)
    rank = _node_rank(flags, hosts)
    slots = list(hosts.values())[rank]
    size = {"nodes": Setting(len(hosts), ""), "procs": Setting(len(slots), "")}
    variables = {
        **_place_variables(hosts, rank),
        **import_variables(),
        **_device_variables(flags, slots, from_a_hostfile=bool(listed)),
        **_thread_variables(flags, len(slots)),
    }
    if len(hosts) > 1:
        placement = _one_of_many(flags, next(iter(hosts)), rank)
    elif "master_port" in flags.given and (port := flags.count("master_port", 0, 65535)):
        extras["variables"] = {"MASTER_PORT": str(port)}
    settings = {**script, **size, **flags.own()}
    call = LauncherCall(settings, placement, extras, dialect, warnings=flags.warnings)
    return call.with_variables(variables)


def _needs_ssh(flags: Flags, hosts: Hosts) -> bool:
    if flags.is_on("no_ssh"):
        if flags.is_remote:
            flags.refuse("no_ssh", "this cannot go with --on. Drop one of them.")
        return False
    first = next(iter(hosts))
    is_here = len(hosts) == 1 and (first == _HERE or network.is_ours(first))
    return flags.is_remote or flags.is_on("force_multi") or not is_here


def _over_ssh(flags: Flags, hosts: Hosts, call: LauncherCall) -> LauncherCall:
    """With no `hosts`, -o or a target names them."""
    if "venv_script" in flags.given:
        flags.refuse(
            "venv_script",
            "Paceline does not source this script. Give its environment's Python with --python.",
        )
    if flags.text("on") == "local":
        flags.refuse("on", "the hostfile names other machines. Drop it, or add --no_ssh.")
    if "bind_cores_to_rank" in flags.given:
        flags.warn("bind_cores_to_rank", "this has no effect over SSH. Set OMP_NUM_THREADS there")
    settings = {"on": Setting("ssh", flags.setting("hostfile").where), **call.settings}
    if not hosts and not flags.is_remote:
        hosts = _narrow(flags, _this_machine(flags))
    if not hosts:
        for ours, theirs, most in (
            ("nodes", "num_nodes", MOST_NODES),
            ("procs", "num_gpus", MOST_PROCS),
        ):
            if count := _limit(flags, theirs, most):
                settings[ours] = Setting(count, flags.setting(theirs).where)
    port = flags.count("ssh_port", 1, 65535) if "ssh_port" in flags.given else None
    listed = [
        Host(
            name=f"ssh://{name}:{port}" if port else name,
            procs=len(slots),
            env={
                **_place_variables(hosts, rank),
                machine.device_variable(): ",".join(map(str, slots)),
            },
        )
        for rank, (name, slots) in enumerate(hosts.items())
    ]
    call = call._replace(settings=settings, placement=call.placement._replace(hosts=listed))
    return call.with_variables(import_variables())


def _place_variables(hosts: Hosts, rank: int) -> dict[str, str]:
    slots = list(hosts.values())[rank]
    return {"CROSS_RANK": str(rank), "CROSS_SIZE": str(len(hosts)), "LOCAL_SIZE": str(len(slots))}


def import_variables() -> dict[str, str]:
    """What workers inherit from a launcher that has imported DeepSpeed."""
    name = "PYTORCH_NVML_BASED_CUDA_CHECK"
    return {name: os.environ.get(name, "1")}


def _limit(flags: Flags, name: str, most: int) -> int | None:
    """DeepSpeed writes "no limit" as -1, and takes 0 for it too."""
    return None if flags.text(name) in ("-1", "0") else flags.count(name, 1, most)


def _listed_hosts(flags: Flags) -> Hosts:
    path = flags.text("hostfile")
    if os.path.isfile(path):
        return hostfile.read(Path(path))
    if (_limit(flags, "num_nodes", MOST_NODES) or 1) > 1 and not flags.is_remote:
        problem = f"there is no hostfile {quote(path)} to list the nodes. Name one with --hostfile."
        flags.refuse("num_nodes", problem)
    if "hostfile" in flags.given and path not in ("", os.devnull):
        flags.warn("hostfile", f"there is no file {quote(path)}, so only this machine is used")
    return {}


def _chooses_slots(flags: Flags) -> bool:
    filtered = flags.text("include") or flags.text("exclude")
    return bool(filtered or _limit(flags, "num_gpus", MOST_PROCS))


def _this_machine(flags: Flags) -> Hosts:
    env = dict(os.environ)
    if _chooses_slots(flags):  # they count among all of the machine's devices
        env.pop(machine.device_variable(), None)
    count = 0 if env.get("DS_ACCELERATOR") == "cpu" else len(devices.visible(env).ids)
    if not count and re.search(r":\s*\d", flags.text("include")):
        count = MOST_PROCS  # CPUs, or devices that we cannot count: the user's word holds
    return {_HERE: list(range(count or 1))}


def _narrow(flags: Flags, hosts: Hosts) -> Hosts:
    nodes, gpus = _limit(flags, "num_nodes", MOST_NODES), _limit(flags, "num_gpus", MOST_PROCS)
    filters = [name for name in ("include", "exclude") if flags.text(name)]
    if len(filters) > 1:
        flags.refuse("exclude", "this cannot go with --include. Drop one of them.")
    if filters and (nodes or gpus):
        flags.refuse(filters[0], "this cannot go with --num_nodes or --num_gpus. Drop one of them.")
    if filters:
        narrow = hostfile.include if filters == ["include"] else hostfile.exclude
        return flags.read(filters[0], lambda text: narrow(hosts, text))
    return {host: list(range(gpus)) if gpus else hosts[host] for host in list(hosts)[:nodes]}


def _node_rank(flags: Flags, hosts: Hosts) -> int:
    if flags.is_on("no_ssh"):
        if "node_rank" not in flags.given:
            flags.refuse("no_ssh", "this needs the machine's place. Add --node_rank N, from 0.")
        return flags.count("node_rank", 0, len(hosts) - 1)
    return 0


def _one_of_many(flags: Flags, first_host: str, rank: int) -> Placement:
    host = flags.text("master_addr").strip("[]") or first_host
    return Placement("deepspeed", host, flags.count("master_port", 1, 65535), rank == 0, rank)


def _device_variables(flags: Flags, slots: list[int], from_a_hostfile: bool) -> dict[str, str]:
    variable, chosen = machine.device_variable(), ",".join(map(str, slots))
    inherited = os.environ.get(variable)
    if inherited and not (from_a_hostfile or _chooses_slots(flags)):
        return {}
    if inherited and not set(chosen.split(",")) <= set(inherited.split(",")):
        flags.warnings.append(
            f"{variable}={inherited} is replaced by {chosen}, as under deepspeed. "
            "Choose the devices with --include"
        )
    return {variable: chosen}


def _thread_variables(flags: Flags, procs: int) -> dict[str, str]:
    if not flags.is_on("bind_cores_to_rank"):
        return {}
    cores = machine.physical_cores()
    if "bind_core_list" in flags.given:
        cores = flags.read("bind_core_list", _count_cores)
    threads = max(cores // procs, 1)
    done = f"each worker gets OMP_NUM_THREADS={threads}, but is not bound to cores"
    flags.warn("bind_cores_to_rank", done)
    return {"OMP_NUM_THREADS": str(threads)}


def _count_cores(text: str) -> int:
    cores: set[int] = set()
    for part in text.split(","):
        found = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", part)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else ()
        if not span:
            raise ValueError(f"got {quote(part)}. Give cores and rising ranges, as in 0-3,8.")
        cores.update(span)
    return len(cores)


def _rank_logs(flags: Flags) -> str | None:
    name = "enable_each_rank_log"
    if flags.text(name) == "None":
        return None
    folder = planning.writable_folder(flags.read(name, values.filled), flags.setting(name).where)
    return os.path.join(folder, time.strftime("%Y%m%d%H%M%S_rank"))
