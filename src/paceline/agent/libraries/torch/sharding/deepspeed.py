"""DeepSpeed's engine, at every stage of ZeRO.

Its optimiser updates float32 master weights, of which each rank has a partition from stage 1 on.
The model's parameters follow from those, so a snapshot holds only the masters and their moments.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch

from ....state.interface import Captured, Restoring
from .. import models
from .base import Sharding, laid_out

_STAGE_3 = "DeepSpeedZeroOptimizer_Stage3"
_FLAT, _ONE_BY_ONE = "FP16_Optimizer", "FP16_UnfusedOptimizer"
_WRAPPERS = {
    "DeepSpeedZeroOptimizer": ("single_partition_of_fp32_groups", "bit16_groups"),
    "BF16_Optimizer": ("fp32_groups_flat_partition", "bf16_groups"),
    _STAGE_3: ("fp32_partitioned_groups_flat", "fp16_groups"),
    _FLAT: ("fp32_groups_flat", "fp16_groups"),
    _ONE_BY_ONE: ("fp32_groups", "fp16_groups"),
}
"""For each wrapper of an optimiser: the attributes with its masters and the model's parameters."""
_SMALL = 64
_COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_OF_THE_ENGINE = {
    "has_moe_layers": "mixture of experts",
    "mpu": "model parallelism",
    "curriculum_scheduler_legacy": "curriculum learning",
    "progressive_layer_drop": "progressive layer dropping",
    "random_ltd_scheduler": "random token dropping",
    "quantizer": "quantisation during training",
}
_OF_THE_WRAPPER = {
    "swap_optimizer": "offload to NVMe",
    "params_in_nvme_and_cpu": "offload to NVMe",
    "backup_optimizer": "partial offload",
}


class DeepSpeed(Sharding):
    is_replicated = is_in_torchs_format = False

    def __init__(self, engine: Any) -> None:
        self._engine, self._wrapper = engine, engine.optimizer
        self._kind = type(self._wrapper).__name__
        self._masters: list[Any] = []
        self._groups: list[list[Any]] = []
        self._versions = {k: x._version for k, x in models.parameters(engine.module).items()}
        self._overwritten: dict[str, Any] = {}
        """As they were restored."""
        if feature := _uncovered_feature(engine):
            self.layout = f"DeepSpeed's {feature}"
            self.unsupported = f"{self.layout} is not covered"
            return
        if self._kind in _WRAPPERS:  # stage 0 in float32 has none
            self._masters, self._groups = (getattr(self._wrapper, x) for x in _WRAPPERS[self._kind])
        stage = int(engine.zero_optimization_stage())
        self.is_replicated, self.keeps_its_own_gradients = not stage, True
        self.layout = laid_out(f"ZeRO {stage}", self._details())

    def masters(self) -> dict[str, Any]:
        tensors = self._masters
        if self._kind == _ONE_BY_ONE:
            tensors = [master for group in tensors for master in group]
        return {f"master weights {number}": x for number, x in enumerate(tensors)}

    def derived(self) -> Collection[int]:
        return {id(parameter) for group in self._groups for parameter in group}

    @torch.no_grad()
    def spread(self) -> None:
        wrapper = self._wrapper
        if self._kind == _STAGE_3:
            wrapper.checkpoint_event_prologue()  # it drops all that has been gathered
            for part, master in zip(wrapper.fp16_partitioned_groups_flat, self._masters):
                part.data.copy_(master)
            wrapper.checkpoint_event_epilogue()
        elif self._kind in (_FLAT, _ONE_BY_ONE):
            for group, masters in zip(self._groups, self._masters):
                if self._kind == _FLAT:
                    masters = masters.split([parameter.numel() for parameter in group])
                for parameter, master in zip(group, masters):
                    parameter.data.copy_(master.reshape(parameter.shape))
        elif self._masters:
            wrapper.update_lp_params()
        parameters = models.parameters(self._engine.module)
        for name, values in self._overwritten.items():
            parameters[name].data.copy_(values)

    @contextlib.contextmanager
    def with_its_parameters(self) -> Iterator[None]:
        if self._kind != _STAGE_3:
            yield
            return
        self._wrapper._set_fp32_optimizer_param_groups()
        try:
            yield
        finally:
            self._wrapper._clear_fp32_optimizer_param_groups()

    def has_pending_gradients(self) -> bool:
        engine = self._engine
        if getattr(engine, "_unmanaged_backward_count", 0):
            return True
        if engine._is_gradient_accumulation_boundary is not None:  # Accelerate counts for it
            return not engine._is_gradient_accumulation_boundary
        if not getattr(engine, "managed_gradient_accumulation", lambda: True)():
            return False
        return bool(engine.micro_steps % engine.gradient_accumulation_steps())

    def capture(self) -> Captured:
        engine, scale = self._engine, self._loss_scale()
        own = {
            "layout": self.layout,
            "counters": {name: getattr(engine, name) for name in _COUNTERS},
            "accumulated": engine.gradient_accumulation_steps(),
            "scale": {name: getattr(scale, name) for name in _LOSS_SCALE if hasattr(scale, name)},
            "scalers": [scaler.state_dict() for scaler in self._scalers()],
            "overwritten": self._may_be_overwritten(),
        }
        return Captured(own=own)

    def restore(self, saved: Captured, how: Restoring) -> None:
        super().restore(saved, how)
        engine, own, scale = self._engine, saved.own, self._loss_scale()
        vars(engine).update(own["counters"])
        self._overwritten = own["overwritten"]
        if own["accumulated"] != (accumulated := engine.gradient_accumulation_steps()):
            engine.micro_steps = engine.global_steps * accumulated
        if getattr(self._wrapper, "dynamic_loss_scale", getattr(scale, "dynamic_loss_scale", 0)):
            vars(scale).update(own["scale"])  # a fixed one is a setting
        for scaler, state in zip(self._scalers(), own["scalers"]):
            scaler.load_state_dict(state)

    def _may_be_overwritten(self) -> dict[str, Any]:
        """What a script writes to a parameter, as CLIP clamps its scale, is not in the masters.

        DeepSpeed's own writes raise no version. Nor do those through `.data`, so small ones count.
        """
        derived = self.derived() if self._kind != _STAGE_3 else ()
        return {
            name: x.detach()
            for name, x in models.parameters(self._engine.module).items()
            if id(x) in derived and (x.numel() <= _SMALL or x._version != self._versions[name])
        }

    def _loss_scale(self) -> Any:
        wrapper = self._wrapper
        return getattr(wrapper, "loss_scaler", getattr(wrapper, "loss_scale_config", wrapper))

    def _scalers(self) -> list[Any]:
        """torch's own, which DeepSpeed uses under `torch_autocast`."""
        found = (
            vars(self._engine).get("torch_autocast_z0_gradscaler"),
            getattr(self._wrapper, "torch_autocast_gradscaler", None),
        )
        return [scaler for scaler in found if scaler is not None]

    def _details(self) -> object:
        """All that decides which value of which parameter lies where in the masters."""
        wrapper = self._wrapper
        names = {id(x): name for name, x in models.parameters(self._engine.module).items()}
        groups = getattr(wrapper, "round_robin_bit16_groups", self._groups)
        return (
            self._kind if self._masters else "",
            [[names.get(id(parameter)) for parameter in group] for group in groups],
            getattr(wrapper, "round_robin_bit16_padding", None),
            [(list(master.shape), master.dtype) for master in self.masters().values()],
        )


def _uncovered_feature(engine: Any) -> str:
    """Each keeps state of its own. A class that is not known here may do so too."""
    wrapper, optimizer = engine.optimizer, models.unwrap_optimizer(engine.optimizer)
    if type(engine).__name__ != "DeepSpeedEngine":
        return type(engine).__name__
    if wrapper is not optimizer and type(wrapper).__name__ not in _WRAPPERS:
        return type(wrapper).__name__
    if not isinstance(optimizer, torch.optim.Optimizer):
        return "engine with no optimiser"
    for owner, features in ((engine, _OF_THE_ENGINE), (wrapper, _OF_THE_WRAPPER)):
        for name, feature in features.items():
            if vars(owner).get(name):
                return feature
    if "onebit" in type(optimizer).__module__:
        return "1-bit optimiser"
    return "Muon" if any(group.get("use_muon") for group in optimizer.param_groups) else ""
