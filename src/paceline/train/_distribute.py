from __future__ import annotations

import atexit
import contextlib
import importlib
import importlib.util
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from paceline.agent import emit
from paceline.train._fast_ddp import FastDdp

_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "hpu": "hccl"}


def distribute(
    model: nn.Module,
    *,
    find_unused_parameters: bool = False,
    gradient_dtype: torch.dtype | None = None,
) -> nn.Module:
    """Make a model train on all ranks, as `--strategy` and `--compile` say.

    It picks the device, moves the model there, and makes the process group unless there is one.
    Make the optimiser afterwards, and call what is returned. That has `no_sync()`, for
    accumulating gradients, under every strategy.

    Args:
        find_unused_parameters: Some steps or ranks leave parameters without a gradient.
        gradient_dtype: Send gradients in this type, such as `torch.bfloat16`. Default: their own.
    """
    strategy = os.environ.get(emit.STRATEGY, "ddp")
    compiled = os.environ.get(emit.COMPILE) == "1"
    if strategy not in emit.STRATEGIES:
        known = ", ".join(emit.STRATEGIES)
        raise ValueError(f"{emit.STRATEGY} is {strategy!r}. Give one of: {known}")
    if strategy == "fsdp" and find_unused_parameters:
        raise ValueError("fsdp needs the same parameters used on all ranks. Use fast_ddp or ddp")
    if strategy == "ddp" and gradient_dtype:
        raise ValueError("ddp sends gradients as they are. Use fast_ddp or fsdp for gradient_dtype")
    emit.distributed()
    device = _device(compiled)
    _join(device)
    model.to(device)
    options: dict[str, Any] = {"backend": "hpu_backend"} if device.type == "hpu" else {}
    if strategy == "ddp":
        # Buckets that are the gradients' own memory spare a copy, and that much memory.
        wrap = {"find_unused_parameters": find_unused_parameters, "gradient_as_bucket_view": True}
        model = nn.parallel.DistributedDataParallel(model, **wrap)  # type: ignore[arg-type]
    elif strategy == "fast_ddp":
        vars(model)["no_sync"] = FastDdp(model, gradient_dtype).no_sync
    else:
        _shard(model, device, gradient_dtype)
    if compiled:
        model.compile(**options)  # in place, so that the names in a checkpoint stay
    return model


def _device(compiled: bool) -> torch.device:
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if importlib.util.find_spec("habana_frameworks"):
        if compiled:  # read as the bridge is loaded
            os.environ.setdefault("PT_HPU_LAZY_MODE", "0")
        importlib.import_module("habana_frameworks.torch.distributed.hccl")
        return torch.device("hpu")
    if torch.cuda.is_available():
        count = torch.cuda.device_count()
        _refuse_a_shared_gpu(count)
        device = torch.device("cuda", local_rank % count)
        torch.cuda.set_device(device)
        return device
    return torch.device("cpu")


def _refuse_a_shared_gpu(count: int) -> None:
    """NCCL would refuse it only at the first collective, after the model has been loaded."""
    workers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if dist.is_initialized() and "nccl" not in dist.get_backend():
        return
    # A worker that sees one GPU may have been given its own.
    has_its_own = count == 1 and not emit.sees_the_nodes_devices()
    if int(os.environ.get("LOCAL_RANK", 0)) >= count and not has_its_own:
        raise RuntimeError(
            f"{workers} workers would share {count} GPU{'s' if count > 1 else ''}, which NCCL "
            f"refuses. Use --procs {count}"
        )


def _join(device: torch.device) -> None:
    if dist.is_initialized():
        return
    backend = _BACKENDS[device.type]
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group(backend)
    else:
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
    atexit.register(_leave)


def _leave() -> None:
    """gloo's threads abort a process that ends while they live."""
    if dist.is_initialized():
        dist.destroy_process_group()


def _shard(model: Any, device: torch.device, gradient_dtype: torch.dtype | None) -> None:
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    if not hasattr(fsdp, "fully_shard"):
        raise RuntimeError("fsdp needs torch 2.6 or later. Upgrade it, or use ddp")
    if len({p.dtype for p in model.parameters() if p.requires_grad}) > 1:
        raise ValueError("fsdp needs parameters of one dtype. Use fast_ddp or ddp")
    if scalars := [name for name, p in model.named_parameters() if not p.ndim]:
        raise ValueError(f"fsdp cannot shard the scalar {scalars[0]}. Give it the shape (1,)")
    for tensor in (*model.parameters(), *model.buffers()):  # each rank keeps a shard of its own
        dist.broadcast(tensor.detach(), 0)
    options: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (dist.get_world_size(),)),
        "mp_policy": fsdp.MixedPrecisionPolicy(reduce_dtype=gradient_dtype),
    }
    for block in [*_blocks(model), model]:
        fsdp.fully_shard(block, **options)

    @contextlib.contextmanager
    def no_sync() -> Iterator[None]:
        model.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            model.set_requires_gradient_sync(True)

    vars(model)["no_sync"] = no_sync


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The layers of its outermost ModuleLists, less those with a weight that is tied outside."""

    def uses(module: nn.Module) -> list[int]:
        return [id(p) for _, p in module.named_parameters(remove_duplicate=False)]

    def layers(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_a_layer = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
            yield from [child] if is_a_layer else layers(child)

    everywhere = Counter(uses(model))
    return [x for x in layers(model) if uses(x) and Counter(uses(x)).items() <= everywhere.items()]
