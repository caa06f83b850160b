"""Reads `accelerate launch`'s command line and config file into one node of a job.

Like that command, it settles the variables and leaves the rest to torchrun's or deepspeed's code.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from paceline.agent.formats.agent_config import LauncherBehaviour
from paceline.agent.system import devices, network
from paceline.cli.frontends import accelerate_config, deepspeed, machine, torchrun
from paceline.cli.frontends import accelerate_variables as carried
from paceline.cli.frontends.accelerate_config import AccelerateConfig
from paceline.cli.frontends.accelerate_options import OPTIONS, REFUSED
from paceline.cli.frontends.call import (
    DEFAULT_PORT,
    MOST_NODES,
    MOST_PROCS,
    LauncherCall,
    only_node,
    plain_extras,
    script_settings,
)
from paceline.cli.frontends.flags import Flags, Syntax
from paceline.job import values
from paceline.job.errors import UsageError, quote
from paceline.job.settings import Setting

SYNTAX = Syntax(
    "accelerate", OPTIONS, "launch --num_processes 4 --max-restarts 3 train.py", abbreviates=False
)

_OTHER_COMMANDS = ("config", "env", "test", "estimate-memory", "merge-weights", "to-fsdp2")
# The distributed type that each switch chooses. The first that is on wins.
_SWITCHES = {
    "use_deepspeed": "deepspeed",
    "use_fsdp": "fsdp",
    "use_megatron_lm": "megatron_lm",
    "multi_gpu": "multi_gpu",
}
_ON_CPUS_OR_ALONE = ("no", "multi_cpu")
_DEVICE_VARIABLES = {
    "multi_hpu": "HABANA_VISIBLE_MODULES",
    "multi_mlu": "MLU_VISIBLE_DEVICES",
    "multi_musa": "MUSA_VISIBLE_DEVICES",
    "multi_neuron": "NEURON_RT_VISIBLE_CORES",
    "multi_npu": "ASCEND_RT_VISIBLE_DEVICES",
    "multi_sdaa": "SDAA_VISIBLE_DEVICES",
    "multi_xpu": "ZE_AFFINITY_MASK",
}
_AS_FOR_TORCHRUN = ("module", "no_python", "rdzv_backend", "rdzv_conf", "role", "tee", "log_dir")


class _Shape(NamedTuple):
    kind: str
    """The distributed type, in lower case."""
    on_cpus: bool
    processes: int
    machines: int

    @property
    def procs(self) -> int:
        """On this machine."""
        return 1 if self.kind == "no" else self.processes // self.machines


def translate(arguments: list[str]) -> LauncherCall:
    first = arguments[0] if arguments else ""
    if first in _OTHER_COMMANDS and not os.path.isfile(first):
        raise UsageError(f"Paceline replaces only `accelerate launch`. Run: accelerate {first}")
    flags = SYNTAX.parse(arguments[1:] if first == "launch" else arguments)
    script = script_settings(flags)
    typed = frozenset(flags.given)
    config = _config(flags)
    if config:
        flags.fill_in(config.flags)
        flags.warnings += config.warnings
    for name, problem in REFUSED.items():
        if name in flags.given:
            flags.refuse(name, problem)
    shape = _shape(flags, config, typed)
    variables = _variables(flags, config, shape, typed)
    if shape.kind == "no":
        # With a LOCAL_RANK, Accelerate would wrap the model for a world of one.
        dialect = LauncherBehaviour(gives_ranks=False, substitutes=False)
        call = LauncherCall(
            {**script, "procs": Setting(1, "")}, only_node(), plain_extras(), dialect
        )
    elif shape.kind == "deepspeed" and shape.machines > 1 and _wants_nossh(flags):
        call = deepspeed.call_for(_deepspeed_flags(flags, shape))
    else:
        call = torchrun.call_for(_torchrun_flags(flags, shape))
    settings, warnings = {**call.settings, **flags.own()}, [*flags.warnings, *call.warnings]
    return call._replace(settings=settings, warnings=warnings).with_variables(variables)


def _config(flags: Flags) -> AccelerateConfig | None:
    if "config_file" in flags.given:
        path = Path(flags.read("config_file", values.filled))
    else:
        path = accelerate_config.default_path()
        if flags.is_on("cpu") or not os.path.isfile(path):
            return None
    return accelerate_config.read(path, [option.name for option in OPTIONS])


def _shape(flags: Flags, config: AccelerateConfig | None, typed: frozenset[str]) -> _Shape:
    """`typed`: the options that are on the command line."""
    rivals = [name for name in ("cpu", "multi_gpu", "use_deepspeed", "use_fsdp") if name in typed]
    if len(rivals) > 1:
        flags.refuse(rivals[1], f"this cannot go with --{rivals[0]}. Drop one of them.")
    machines = flags.count("num_machines", 1, MOST_NODES)
    gpus = 0 if config or flags.is_on("cpu") else len(devices.visible(os.environ).ids)
    processes = max(gpus, 1)
    if "num_processes" in flags.given:
        processes = flags.count("num_processes", 1, MOST_PROCS * machines)
    elif config and config.distributed_type != "no":
        remedy = "If the file was cut off, restore the rest. Or add the key, or --num_processes."
        raise UsageError(f"there is no num_processes. {remedy}", config.end)

    kind = config.distributed_type if config else "no"
    if flags.is_on("cpu"):
        kind = "multi_cpu" if kind == "multi_cpu" or "num_processes" in typed else "no"
    elif chosen := [chosen for switch, chosen in _SWITCHES.items() if switch in typed]:
        kind = chosen[0]
    elif processes > 1 and gpus > 1:
        kind = "multi_gpu"
    on_cpus = flags.is_on("cpu") or kind == "multi_cpu" or bool(config and config.use_cpu)
    if kind == "multi_cpu" and processes == 1:
        kind = "no"

    if kind == "no" and processes > 1:
        remedy = "For more, add --multi_gpu, or --cpu with --num_processes"
        flags.warn("num_processes", f"one process is started, as by accelerate launch. {remedy}")
    elif kind != "no" and processes % machines:
        problem = f"{machines} machines cannot share {processes} evenly"
        if processes < machines:
            flags.refuse("num_processes", f"{problem}. Give the workers of all machines together.")
        flags.warn("num_processes", f"{problem}, so each starts {processes // machines}")
    return _Shape(kind, on_cpus, processes, machines)


def _variables(
    flags: Flags, config: AccelerateConfig | None, shape: _Shape, typed: frozenset[str]
) -> dict[str, str]:
    variables = carried.of_precision(flags)
    if flags.is_on("debug"):
        variables["ACCELERATE_DEBUG_MODE"] = "true"
    if flags.is_on("enable_cpu_affinity"):
        variables["ACCELERATE_CPU_AFFINITY"] = "1"
    if (ids := flags.read("gpu_ids", _device_ids)) != "all":
        variables[_DEVICE_VARIABLES.get(shape.kind) or machine.device_variable()] = ids

    if shape.kind == "deepspeed":
        variables.update(_deepspeed_variables(flags, config, typed))
    else:
        variables.update(carried.of(flags, carried.DYNAMO), OMP_NUM_THREADS=_threads(flags, shape))
    if shape.kind in _ON_CPUS_OR_ALONE:
        return {**variables, **_cpu_or_lone_variables(flags, shape)}
    if shape.kind == "fsdp":
        variables.update(carried.of(flags, carried.FSDP), ACCELERATE_USE_FSDP="true")
    if shape.kind == "megatron_lm":
        variables.update(carried.of(flags, carried.MEGATRON), ACCELERATE_USE_MEGATRON_LM="true")
    follows_the_file = typed.isdisjoint(_SWITCHES)
    has_a_mesh = config and follows_the_file and "parallelism_config" in config.sections
    if has_a_mesh or flags.is_on("use_parallelism_config"):
        variables.update(carried.of_parallelism(flags))
    return variables


def _device_ids(value: object) -> str:
    ids = re.sub(r"[\s\[\]]", "", ",".join(map(str, values.items(value))))
    if ids.lower() == "all":
        return "all"
    if not re.fullmatch(r"((-?\d+|(GPU|MIG)-[\w/-]+)(,|$))*", ids):
        raise ValueError(f"got {quote(value)}. Give all, or devices as in 0,2.")
    return ids


def _threads(flags: Flags, shape: _Shape) -> str:
    if "num_cpu_threads_per_process" in flags.given:
        return str(flags.count("num_cpu_threads_per_process", 1, 100_000))
    if inherited := os.environ.get("OMP_NUM_THREADS"):
        return inherited
    sharing = max(shape.processes // shape.machines, 1)
    return str(max(machine.physical_cores() // sharing, 1)) if shape.on_cpus else "1"


def _cpu_or_lone_variables(flags: Flags, shape: _Shape) -> dict[str, str]:
    variables = {"ACCELERATE_USE_CPU": str(shape.on_cpus)}
    if shape.on_cpus:
        variables["KMP_BLOCKTIME"] = "1"
    # With no mpirun to part them first, this would pin all workers to the same cores.
    if shape.on_cpus and shape.procs == 1:
        variables["KMP_AFFINITY"] = "granularity=fine,compact,1,0"
    if shape.kind == "no" and max(shape.processes, shape.machines) > 1:
        variables["MASTER_ADDR"] = flags.text("main_process_ip") or "127.0.0.1"
        variables["MASTER_PORT"] = str(_port(flags))
    return variables


def _deepspeed_variables(
    flags: Flags, config: AccelerateConfig | None, typed: frozenset[str]
) -> dict[str, str]:
    # Accelerate refuses some of these beside a DeepSpeed config file, which would override them.
    from_the_file = list(config.sections.get("deepspeed_config", ())) if config else []
    if "mixed_precision" in flags.given.keys() - typed:
        from_the_file.append("mixed_precision")
    path = [*filter(None, os.environ.get("PYTHONPATH", "").split(":")), os.getcwd()]
    return {
        **deepspeed.import_variables(),
        **carried.of(flags, carried.DEEPSPEED),
        "ACCELERATE_USE_DEEPSPEED": "true",
        "ACCELERATE_CONFIG_DS_FIELDS": ",".join(from_the_file).lower(),
        "PYTHONPATH": ":".join(path),
    }


def _port(flags: Flags) -> int:
    if "main_process_port" in flags.given:
        return flags.count("main_process_port", 0, 65535)
    return DEFAULT_PORT


def _torchrun_flags(flags: Flags, shape: _Shape) -> Flags:
    given = {name: flags.setting(name) for name in _AS_FOR_TORCHRUN}
    given["nproc_per_node"] = Setting(str(shape.procs), flags.setting("num_processes").where)
    port, where = _port(flags), flags.setting("main_process_port").where
    if flags.is_remote:
        given |= {"on": flags.setting("on"), "nnodes": Setting(shape.machines, "--num_machines")}
    elif shape.machines > 1:
        host = flags.text("main_process_ip").strip("[]")
        if not host:
            problem = "the machines cannot find each other. Add --main_process_ip, the first one's."
            flags.refuse("num_machines", problem)
        if port:
            where = flags.setting("main_process_ip").where
        given["rdzv_endpoint"] = Setting(network.endpoint(host, port), where)
        given["nnodes"] = flags.setting("num_machines")
        given["node_rank"] = flags.setting("machine_rank")
    elif "main_process_port" in flags.given and port:
        if _is_free(port):
            given["master_port"] = Setting(str(port), where)
        else:
            flags.warn("main_process_port", f"port {port} is taken, so a free one is used")
    return Flags(torchrun.SYNTAX, given, flags.command)


def _is_free(port: int) -> bool:
    try:
        network.listen("127.0.0.1", port).close()
    except OSError:
        return False
    return True


def _wants_nossh(flags: Flags) -> bool:
    name = "deepspeed_multinode_launcher"
    if flags.is_remote:
        return False
    if flags.text(name) not in ("standard", "nossh"):
        problem = f"{quote(flags.text(name))} starts the other machines."
        remedy = "Add --on ssh -o hostfile=FILE, or choose standard and run this on each machine."
        flags.refuse(name, f"{problem} {remedy}")
    return flags.text(name) == "nossh"


def _deepspeed_flags(flags: Flags, shape: _Shape) -> Flags:
    if not os.path.isfile(flags.text("deepspeed_hostfile")):
        flags.refuse("deepspeed_hostfile", "nossh needs a hostfile. Name one, or choose standard.")
    given = {
        "no_ssh": Setting(True, ""),
        "hostfile": flags.setting("deepspeed_hostfile"),
        "node_rank": flags.setting("machine_rank"),
        "master_addr": flags.setting("main_process_ip"),
        "master_port": Setting(_port(flags), flags.setting("main_process_port").where),
        "module": flags.setting("module"),
        "no_python": flags.setting("no_python"),
    }
    if flags.text("deepspeed_exclusion_filter"):
        given["exclude"] = flags.setting("deepspeed_exclusion_filter")
    elif flags.text("deepspeed_inclusion_filter"):
        given["include"] = flags.setting("deepspeed_inclusion_filter")
    else:
        given["num_gpus"] = Setting(shape.procs, flags.setting("num_processes").where)
    return Flags(deepspeed.SYNTAX, given, flags.command)
