"""A SageMaker training container, and the variables that its training toolkit would make."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..system import devices
from . import NodeLocation

BASE = "/opt/ml"
CHANNEL = "paceline"
"""The one that carries the job."""

_IN_THE_ENV = """hosts current_host network_interface_name current_instance_type
    current_instance_group current_instance_group_hosts instance_groups instance_groups_dict
    distribution_instance_groups is_hetero framework_module input_config_dir input_data_config
    input_dir log_level model_dir module_dir module_name num_cpus num_gpus num_neurons
    output_data_dir output_dir output_intermediate_dir resource_config user_entry_point"""
_TOOLKITS_OWN = ("program", "submit_directory", "region", "job_name", "container_log_level")


class Config(NamedTuple):
    """The files of `input/config`."""

    resourceconfig: dict[str, Any]
    inputdataconfig: dict[str, Any]
    hyperparameters: dict[str, str]

    @classmethod
    def read(cls, base: str = BASE) -> Config:
        def load(name: str) -> Any:
            with open(f"{base}/input/config/{name}.json", encoding="utf-8") as file:
                return json.load(file)

        return cls(*map(load, cls._fields))


def locate(env: Mapping[str, str]) -> NodeLocation:
    resources = Config.read().resourceconfig
    hosts = resources["hosts"]  # in the order of text, so algo-10 comes before algo-2
    return NodeLocation(hosts[0], 0, hosts.index(resources["current_host"]))


def expected_variables(command: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    gpus, name = len(devices.visible(env).ids), env.get("TRAINING_JOB_NAME", "")
    return variables(Config.read(), BASE, os.getcwd(), command, gpus, name)


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _spelled(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, separators=(",", ":"), sort_keys=True)


def arguments(hyperparameters: Mapping[str, str]) -> list[str]:
    words = []
    for name, text in sorted(hyperparameters.items()):
        if not name.startswith("sagemaker_"):
            value = _decoded(text)
            if isinstance(value, dict):
                value = ",".join(f"{key}={item}" for key, item in sorted(value.items()))
            words += [("--" if name[1:] else "-") + name, "" if value is None else str(value)]
    return words


def variables(
    config: Config, base: str, code: str, command: Sequence[str], gpus: int, job_name: str
) -> dict[str, str]:
    resources = config.resourceconfig
    hosts, host = resources["hosts"], resources["current_host"]
    entry, *words = command[1:] if command[0] == "-m" else command
    channels = {name: value for name, value in config.inputdataconfig.items() if name != CHANNEL}
    given = {name: _decoded(text) for name, text in config.hyperparameters.items()}
    reserved = {name for name in given if name.startswith("sagemaker_")}
    groups = {group["instance_group_name"]: group for group in resources.get("instance_groups", [])}
    group = resources.get("current_group_name", "homogeneousCluster")
    facts: dict[str, Any] = {
        "additional_framework_parameters": {
            name: given[name] for name in reserved if name.partition("_")[2] not in _TOOLKITS_OWN
        },
        "hyperparameters": {name: given[name] for name in given.keys() - reserved},
        "channel_input_dirs": {name: f"{base}/input/data/{name}" for name in channels},
        "input_data_config": channels,
        "resource_config": resources,
        "hosts": hosts,
        "distribution_hosts": hosts,
        "current_host": host,
        "master_hostname": hosts[0],
        "is_master": host == hosts[0],
        "network_interface_name": resources.get("network_interface_name", "eth0"),
        "current_instance_type": resources.get("current_instance_type", "local"),
        "current_instance_group": group,
        "current_instance_group_hosts": groups.get(group, {}).get("hosts", []),
        "instance_groups": list(groups),
        "instance_groups_dict": groups,
        "distribution_instance_groups": [],
        "topology": resources.get("topology", []),
        **dict.fromkeys(("is_hetero", "is_smddpmprun_installed", "is_smddprun_installed"), False),
        **dict.fromkeys(("framework_module", "is_modelparallel_enabled")),
        "job_name": job_name,
        "log_level": 20,
        "num_cpus": os.cpu_count(),
        "num_gpus": gpus,
        "num_neurons": 0,
        "input_dir": f"{base}/input",
        "input_config_dir": f"{base}/input/config",
        "model_dir": f"{base}/model",
        "output_dir": f"{base}/output",
        "output_data_dir": f"{base}/output/data",
        "output_intermediate_dir": f"{base}/output/intermediate",
        "module_dir": code,
        "module_name": entry.removesuffix(".py"),
        "user_entry_point": entry,
    }
    found = {
        **{name: facts[name] for name in _IN_THE_ENV.split()},
        **{f"channel_{name}": path for name, path in facts["channel_input_dirs"].items()},
        **{f"hp_{name}": value for name, value in facts["hyperparameters"].items()},
        "channels": sorted(channels),
        "hps": facts["hyperparameters"],
        "framework_params": facts["additional_framework_parameters"],
        "user_args": words,
        "training_env": facts,
    }
    return {f"SM_{name.upper()}": _spelled(value) for name, value in found.items()}
