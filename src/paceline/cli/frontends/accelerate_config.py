"""Reads a config file of Accelerate's. JSON is YAML too, so one reader serves both."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from paceline.job import settings, values, yamltree
from paceline.job.errors import UsageError, quote
from paceline.job.settings import Setting, Settings
from paceline.job.yamltree import YamlValue

_TYPES = (
    *("no", "multi_cpu", "multi_gpu", "deepspeed", "fsdp", "megatron_lm", "xla", "multi_hpu"),
    *("multi_mlu", "multi_musa", "multi_neuron", "multi_npu", "multi_sdaa", "multi_xpu"),
)
_AS_FLAGS = (
    *("mixed_precision", "num_processes", "num_machines", "machine_rank", "gpu_ids", "debug"),
    *("main_process_ip", "main_process_port", "dynamo_backend"),
)
# The keys of a section are flags too. In some sections they may go without this prefix.
_SECTIONS = {
    "deepspeed_config": "",
    "dynamo_config": "dynamo_",
    "fp8_config": "fp8_",
    "fsdp_config": "fsdp_",
    "megatron_lm_config": "",
    "mpirun_config": "",
    "parallelism_config": "",
}
# `accelerate launch` does nothing with these. A broken value still shows that a file is damaged.
_IDLE: dict[str, Callable[[object], object]] = {
    **dict.fromkeys(("same_network", "enable_cpu_affinity", "downcast_bf16"), values.switch),
    **dict.fromkeys(("tpu_use_cluster", "tpu_use_sudo"), values.switch),
    **dict.fromkeys(("tpu_name", "tpu_zone", "tpu_vm", "tpu_env"), values.items),
    **dict.fromkeys(("main_training_function", "command_file", "commands"), values.items),
    "rdzv_backend": values.one_of(("static", "c10d", "etcd", "etcd-v2"), "back end"),
}
_KEYS = ("compute_environment", "distributed_type", "use_cpu", "fp16")
_KNOWN = (*_KEYS, *_AS_FLAGS, *_SECTIONS, *_IDLE)
_CUT_OFF = "If the file was cut off, restore the rest."


class AccelerateConfig(NamedTuple):
    distributed_type: str
    """In lower case."""
    use_cpu: bool
    flags: Settings
    sections: dict[str, list[str]]
    """The keys of each section that has any."""
    end: str
    """The file and its last line."""
    warnings: list[str]


def default_path() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.environ.get("HF_HOME", os.path.join(cache, "huggingface"))
    return Path(os.path.expanduser(home), "accelerate", "default_config.yaml")


def read(path: Path, flag_names: Collection[str]) -> AccelerateConfig:
    text = settings.read_text(path)
    last_line = text.rstrip().count("\n") + 1
    end = f"{path}:{last_line}"
    root = yamltree.parse(path, text.encode())
    if root is None or not isinstance(root.value, dict):
        problem = f"this is not a mapping of keys to values. {_CUT_OFF} Or run `accelerate config`."
        raise UsageError(problem, f"{path}:{root.line}" if root else end)
    if text.rstrip(" ").endswith(":") and "#" not in text.rpartition("\n")[2]:
        raise UsageError(f"the last key has no value. {_CUT_OFF} Or remove the key.", end)
    top = {key: _setting(path, key, node) for key, node in root.value.items() if not node.null}
    _check_keys(path, root, top)
    if "distributed_type" not in top:
        raise UsageError(f"there is no distributed_type. {_CUT_OFF} Or add the key.", end)
    kind = top["distributed_type"].read(_distributed_type)
    use_cpu = "use_cpu" in top and top["use_cpu"].read(values.switch)
    config = AccelerateConfig(
        kind, use_cpu, {x: top[x] for x in _AS_FLAGS if x in top}, {}, end, []
    )
    if "fp16" in top and top["fp16"].read(values.switch):  # from before `mixed_precision`
        config.flags.setdefault("mixed_precision", Setting("fp16", top["fp16"].where))
    for name in _SECTIONS:
        if name in top:
            _add_section(config, path, name, root.value[name], flag_names)
    return config


def _setting(path: Path, key: str, node: YamlValue) -> Setting:
    return Setting(node.plain(), f"{path}:{node.line}: {key}")


def _check_keys(path: Path, root: YamlValue, top: Settings) -> None:
    if "compute_environment" in top:  # first, since SageMaker's files have keys of their own
        top["compute_environment"].read(_compute_environment)
    for key, node in root.value.items():
        if key not in _KNOWN:
            problem = f"unknown key {quote(key)}. {_remedy(key, _KNOWN)}"
            raise UsageError(problem, f"{path}:{node.line}")
        if key in _IDLE and key in top:
            top[key].read(_IDLE[key])


def _remedy(key: str, known: Collection[str]) -> str:
    if nearest := difflib.get_close_matches(key[:100].lower(), known, n=1, cutoff=0.75):
        return f"Did you mean {nearest[0]!r}?"
    return "Remove it, or check its indentation."


def _compute_environment(value: object) -> None:
    if values.text(value) == "AMAZON_SAGEMAKER":
        raise ValueError("AMAZON_SAGEMAKER is not supported. Use `paceline run --on sagemaker`.")
    if values.text(value).upper() != "LOCAL_MACHINE":
        raise ValueError(f"got {quote(value)}. Give LOCAL_MACHINE.")


def _distributed_type(value: object) -> str:
    name = values.text(value).strip().lower()
    if name in ("xla", "tpu"):
        raise ValueError(f"{value} is not supported. Run TPU jobs with `accelerate launch`.")
    if name not in _TYPES:
        choices = ", ".join(x.upper() for x in _TYPES if x != "xla")
        raise ValueError(f"got {quote(value)}. Give one of {choices}.")
    return name


def _add_section(
    config: AccelerateConfig, path: Path, name: str, section: YamlValue, flag_names: Collection[str]
) -> None:
    if not isinstance(section.value, dict):
        problem = "this is not a mapping. Put its keys on indented lines below it."
        raise UsageError(problem, f"{path}:{section.line}: {name}")
    prefix = _SECTIONS[name]
    for key, node in section.value.items():
        config.sections.setdefault(name, []).append(key)
        flag = prefix + key.removeprefix(prefix)
        if flag not in flag_names:
            # No refusal: published files have such keys, which `accelerate launch` passes over.
            problem = f"unknown key {quote(key)} in {name}, which has no effect"
            config.warnings.append(f"{path}:{node.line}: {problem}. {_remedy(flag, flag_names)}")
        elif not node.null:
            config.flags[flag] = _setting(path, key, node)
