"""The settings that `accelerate launch` only hands on to the library, each in a variable."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from paceline.cli.frontends.flags import Flags, LauncherOption
from paceline.job import values
from paceline.job.errors import quote

_DYNAMO_BACKENDS = (
    *("no", "eager", "aot_eager", "inductor", "aot_ts_nvfuser", "nvprims_nvfuser", "cudagraphs"),
    *("ofi", "fx2trt", "onnxrt", "tensorrt", "aot_torchxla_trace_once", "torchxla_trace_once"),
    *("tvm", "hpu_backend", "neuron"),
)
_PREFIXED = ("dynamo_", "fp8_", "gradient_", "deepspeed_")
_FP8_PRODUCTS = ("FPROP", "DGRAD", "WGRAD")


def _whole(value: object) -> str:
    try:
        return str(int(values.text(value)))
    except ValueError:
        raise ValueError(f"got {quote(value)}. Give a whole number.") from None


def _number(value: object) -> str:
    try:
        return str(float(values.text(value)))
    except ValueError:
        raise ValueError(f"got {quote(value)}. Give a number.") from None


def _or_auto(read: Callable[[object], str]) -> Callable[[object], str]:
    """For what `Trainer` may fill in. An old `accelerate config` wrote `none`."""
    return lambda value: _lower(value) if _lower(value) in ("auto", "none") else read(value)


def _lower(value: object) -> str:
    return values.filled(value).lower()


def _truth(value: object) -> str:
    return str(values.switch(value))


def _lower_truth(value: object) -> str:
    return _truth(value).lower()


def _names(value: object) -> str:
    return ",".join(map(str, values.items(value)))


def _dynamo_backend(value: object) -> str:
    return values.one_of(_DYNAMO_BACKENDS, "dynamo back end")(value).upper()


def _three_truths(value: object) -> list[str]:
    words = re.findall(r"\w+", _names(value))
    if len(words) != len(_FP8_PRODUCTS):
        raise ValueError(f"got {quote(value)}. Give three values, as in false,false,true.")
    return list(map(_truth, words))


class Carried(NamedTuple):
    name: str
    spell: Callable[[object], str]
    """Checks a value, and writes it as the library expects."""
    default: str | None = None
    """None: the variable is left out."""
    irregular_variable: str = ""
    is_switch: bool = False

    @property
    def variable(self) -> str:
        prefix = "ACCELERATE_" if self.name.startswith(_PREFIXED) else ""
        return self.irregular_variable or prefix + self.name.upper()

    @property
    def option(self) -> LauncherOption:
        default = False if self.is_switch else self.default
        return LauncherOption(f"--{self.name}", default, f"Set {self.variable}.")


DYNAMO = (
    Carried("dynamo_backend", _dynamo_backend, "no"),
    Carried("dynamo_mode", values.filled, "default"),
    Carried("dynamo_use_fullgraph", _truth, "false", is_switch=True),
    Carried("dynamo_use_dynamic", _truth, is_switch=True),
    Carried("dynamo_use_regional_compilation", _truth, "false", is_switch=True),
)
_FP8 = (
    Carried("fp8_backend", values.filled),
    Carried("fp8_use_autocast_during_eval", _truth, "false", is_switch=True),
    Carried("fp8_margin", _whole, "0"),
    Carried("fp8_interval", _whole, "1"),
    Carried("fp8_format", values.filled, "HYBRID"),
    Carried("fp8_amax_history_len", _whole, "1024"),
    Carried("fp8_amax_compute_algo", values.filled, "most_recent"),
    Carried("fp8_enable_fsdp_float8_all_gather", _truth, "true"),
    Carried("fp8_pad_inner_dim", _truth, "true"),
)
FSDP = (
    Carried("fsdp_version", values.one_of(("1", "2"), "version of FSDP"), "1"),
    Carried("fsdp_sharding_strategy", values.filled, "FULL_SHARD"),
    Carried("fsdp_reshard_after_forward", _lower, "true"),
    Carried("fsdp_offload_params", _lower_truth, "false"),
    Carried("fsdp_min_num_params", _whole, "100000000"),
    Carried("fsdp_auto_wrap_policy", values.filled),
    Carried("fsdp_transformer_layer_cls_to_wrap", _names, None, "FSDP_TRANSFORMER_CLS_TO_WRAP"),
    Carried("fsdp_backward_prefetch", values.filled),
    Carried("fsdp_state_dict_type", values.filled),
    Carried("fsdp_forward_prefetch", _lower_truth, "false"),
    Carried("fsdp_use_orig_params", _lower_truth, "true"),
    Carried("fsdp_cpu_ram_efficient_loading", _lower_truth, "true"),
    Carried("fsdp_sync_module_states", _lower_truth, "true"),
    Carried("fsdp_activation_checkpointing", _lower_truth, "false"),
    Carried("fsdp_activation_checkpointing_offload", _lower_truth, "false"),
    Carried("fsdp_ignored_modules", values.text),
)
_DS = "ACCELERATE_DEEPSPEED_"
DEEPSPEED = (
    Carried("deepspeed_config_file", values.filled),
    Carried("deepspeed_moe_layer_cls_names", _names),
    Carried("gradient_accumulation_steps", _or_auto(_whole)),
    Carried("gradient_clipping", _or_auto(_number)),
    Carried("zero_stage", _whole, None, _DS + "ZERO_STAGE"),
    Carried("offload_optimizer_device", _lower, None, _DS + "OFFLOAD_OPTIMIZER_DEVICE"),
    Carried("offload_param_device", _lower, None, _DS + "OFFLOAD_PARAM_DEVICE"),
    Carried("zero3_init_flag", _lower_truth, None, _DS + "ZERO3_INIT"),
    Carried("zero3_save_16bit_model", _lower_truth, None, _DS + "ZERO3_SAVE_16BIT_MODEL"),
)
MEGATRON = (
    Carried("megatron_lm_tp_degree", _whole, "1"),
    Carried("megatron_lm_pp_degree", _whole, "1"),
    Carried("megatron_lm_gradient_clipping", _number, "1.0"),
    Carried("megatron_lm_use_custom_fsdp", _truth, "false"),
    Carried("megatron_lm_no_load_optim", _truth, "false"),
    Carried("megatron_lm_no_save_optim", _truth, "false"),
    Carried("megatron_lm_eod_mask_loss", _truth, "false"),
    Carried("megatron_lm_optimizer_cpu_offload", _truth, "false"),
    Carried("megatron_lm_overlap_cpu_optimizer_d2h_h2d", _truth, "false"),
    Carried("megatron_lm_use_precision_aware_optimizer", _truth, "false"),
    Carried("megatron_lm_decoder_last_pipeline_num_layers", _whole),
    Carried("megatron_lm_num_micro_batches", _whole),
    Carried("megatron_lm_sequence_parallelism", _truth),
    Carried("megatron_lm_use_distributed_optimizer", _truth),
    Carried("megatron_lm_recompute_activations", _truth),
    Carried("megatron_lm_recompute_granularity", values.filled),
    Carried("megatron_lm_recompute_method", values.filled),
    Carried("megatron_lm_recompute_num_layers", _whole),
    Carried("megatron_lm_attention_backend", values.filled),
    Carried("megatron_lm_attention_dropout", _number),
    Carried("megatron_lm_attention_softmax_in_fp32", _truth),
    Carried("megatron_lm_hidden_dropout", _number),
    Carried("megatron_lm_context_parallel_size", _whole),
    Carried("megatron_lm_expert_model_parallel_size", _whole),
    Carried("megatron_lm_expert_tensor_parallel_size", _whole),
    Carried("megatron_lm_calculate_per_token_loss", _truth),
    Carried("megatron_lm_use_rotary_position_embeddings", _truth),
)
_MESH = (
    Carried("parallelism_config_dp_replicate_size", _whole, "1"),
    Carried("parallelism_config_dp_shard_size", _whole, "1"),
    Carried("parallelism_config_tp_size", _whole, "1"),
    Carried("parallelism_config_cp_size", _whole, "1"),
    Carried("parallelism_config_cp_backend", values.filled, "torch"),
    Carried("parallelism_config_sp_size", _whole, "1"),
    Carried("parallelism_config_sp_backend", values.filled, "deepspeed"),
)
_CONTEXT = (Carried("parallelism_config_cp_comm_strategy", values.filled, "allgather"),)
_SEQUENCE = (
    Carried("parallelism_config_sp_seq_length", values.filled, "None"),
    Carried("parallelism_config_sp_seq_length_is_variable", _truth, "true"),
    Carried("parallelism_config_sp_attn_implementation", values.filled, "sdpa"),
)

_ALL = (*DYNAMO, *_FP8, *FSDP, *DEEPSPEED, *MEGATRON, *_MESH, *_CONTEXT, *_SEQUENCE)
OPTIONS = (
    *(carried.option for carried in _ALL),
    LauncherOption(
        "--fp8_override_linear_precision",
        "no,no,no",
        "Set the three variables that begin with ACCELERATE_FP8_OVERRIDE.",
    ),
)


def of(flags: Flags, family: Iterable[Carried]) -> dict[str, str]:
    return {
        carried.variable: flags.read(carried.name, carried.spell)
        for carried in family
        if carried.name in flags.given or carried.default is not None
    }


def of_precision(flags: Flags) -> dict[str, str]:
    precisions = values.one_of(("no", "fp16", "bf16", "fp8"), "precision")
    precision = flags.read("mixed_precision", precisions)
    variables = {"ACCELERATE_MIXED_PRECISION": precision}
    if precision == "fp8":
        variables.update(of(flags, _FP8))
        overrides = flags.read("fp8_override_linear_precision", _three_truths)
        for product, override in zip(_FP8_PRODUCTS, overrides, strict=True):
            variables[f"ACCELERATE_FP8_OVERRIDE_{product}"] = override
    return variables


def of_parallelism(flags: Flags) -> dict[str, str]:
    variables = {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", **of(flags, _MESH)}
    if int(variables["PARALLELISM_CONFIG_CP_SIZE"]) > 1:
        variables.update(of(flags, _CONTEXT))
    if int(variables["PARALLELISM_CONFIG_SP_SIZE"]) > 1:
        variables.update(of(flags, _SEQUENCE))
    return variables
