"""Runs under the workers' Python, and prints what it finds there. With a framework's name, it is
a worker, and also sums over all ranks.

It travels alone, so it imports nothing of ours, and runs on Python 3.9.
"""

from __future__ import annotations

import json
import os
import platform
import resource
import shutil
import sys
import time
from importlib import import_module, metadata, util
from typing import Any

MODULES = {
    "torch": "torch",
    "jax": "jax",
    "tensorflow": "tensorflow",
    "horovod": "horovod",
    "mpi": "mpi4py",
}
MARK = "examined "


def _version(module: str) -> str:
    for name in (module, f"{module}-cpu"):
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return ""


def _torch_devices() -> dict[str, Any]:
    try:
        torch = import_module("torch")
        return {"usable": torch.cuda.device_count() if torch.cuda.is_available() else 0}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"[:300]}


def facts() -> dict[str, Any]:
    installed = {name: _version(x) for name, x in MODULES.items() if util.find_spec(x)}
    return {
        "host": platform.node(),
        "system": platform.system(),
        "python": sys.executable,
        "version": platform.python_version(),
        "frameworks": installed,
        "torch": _torch_devices() if "torch" in installed else {},
        "shared_memory": shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None,
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE),
    }


def _torch(value: int) -> float:
    torch, dist = import_module("torch"), import_module("torch.distributed")
    device = "cpu"
    if torch.cuda.is_available():
        device = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    total = torch.tensor(value, device=device)
    dist.all_reduce(total)
    result = float(total)
    dist.destroy_process_group()
    return result


def _jax(value: int) -> float:
    import_module("jax").distributed.initialize()
    gather = import_module("jax.experimental.multihost_utils").process_allgather
    return float(gather(value).sum())


def _tensorflow(value: int) -> float:
    tf = import_module("tensorflow")
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    share = value / len(strategy.extended.worker_devices)
    return float(strategy.reduce("SUM", strategy.run(lambda: tf.constant(share)), axis=None))


def _horovod(value: int) -> float:
    horovod = import_module(f"horovod.{'torch' if util.find_spec('torch') else 'tensorflow'}")
    horovod.init()
    return float(sum(horovod.allgather_object(value)))


def _mpi(value: int) -> float:
    return float(import_module("mpi4py.MPI").COMM_WORLD.allreduce(value))


_SUMS = dict(zip(MODULES, (_torch, _jax, _tensorflow, _horovod, _mpi)))


def main(framework: str | None = None) -> None:
    if not framework or os.environ["LOCAL_RANK"] == "0":
        print(MARK + json.dumps(facts()), flush=True)
    if framework:
        rank, world, began = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), time.time()
        total, expected = _SUMS[framework](rank + 1), world * (world + 1) / 2
        if abs(total - expected) > expected * 1e-4:
            raise ArithmeticError(f"the sum over all ranks is {total:g}, not {expected:g}")
        print(f"summed in {time.time() - began:.1f}s")


if __name__ == "__main__":
    main(*sys.argv[1:])
