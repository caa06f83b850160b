"""Warm start with the real torch: the locked release, and an old one.

PACELINE_TEST_TORCH names the interpreter of another release, to try in place of the old one.
"""

import os
import sys
from pathlib import Path

import pytest

from support.clusters.base import CACHE
from support.warm import alike, launch, script

pytestmark = pytest.mark.slow

OTHER = Path(os.environ.get("PACELINE_TEST_TORCH", CACHE / "old-torch/bin/python"))


@pytest.fixture(params=["locked", "other"])
def python(request, need):
    if request.param == "locked":
        return sys.executable
    need(OTHER.exists(), "tests/testbeds/old-torch.sh")
    return OTHER


def test_a_script_as_people_write_it_restarts_with_all_of_torch_loaded(box, python):
    box.install(
        "spy",
        """
        import os, sys
        FORKED_WITH = set()
        os.register_at_fork(before=lambda: FORKED_WITH.update(sys.modules))
        """,
    )
    box.script("""
        import inspect, os, sys, time
        born = time.time()
        import spy
        import torch
        import torch.distributed as dist
        import torch.distributed.fsdp
        from torch.nn.parallel import DistributedDataParallel
        import helpers

        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model = DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.full((1, 2), float(dist.get_rank()))).sum().backward()
        optimizer.step()
        print(model.module.weight.tolist(), inspect.getfile.__module__)
        print({"torch._dynamo", "torch.distributed.fsdp"} <= spy.FORKED_WITH)
        generated = getattr(sys.modules.get("_remote_module_non_scriptable"), "__file__", None)
        assert generated is None or os.path.exists(generated)
        dist.barrier()
        dist.destroy_process_group()
        assert helpers.attempt or helpers.rank or sys.argv[1:]
    """)
    temporary = box.root / "tmp"
    temporary.mkdir()
    options = ("--python", python, "--procs", 2, "--max-restarts", 1, "train.py")
    cold = box.run("--cold", *options, "once").lines()[-2]
    result = box.run(*options, env={"TMPDIR": str(temporary)})
    lines = [line for line in result.lines() if not line.startswith("[Gloo]")]
    assert lines == [cold, "True"] * 2 and "redoing" not in result.err
    assert box.json("status")["left_out"] == {}
    assert not list(temporary.glob("tmp*"))


def test_a_first_launch_with_distribute_preloads_what_ddp_imports(box):
    box.script("""
        import sys
        import torch
        from paceline.train import distribute
        print("torch._dynamo" in sys.modules)
        torch.optim.AdamW(distribute(torch.nn.Linear(2, 1)).parameters())
    """)
    result = box.run("--procs", 2, "train.py")
    assert "True" in result.lines() and "redoing" not in result.err


def test_our_own_optimiser_hooks_are_no_change_to_torch(box):
    box.install("lib", "import torch")
    box.write("model.py", "import lib")
    box.script("from torch.optim.optimizer import Optimizer\nimport model")
    for _ in range(2):
        assert "redoing" not in box.run("train.py").err
        assert box.json("status")["left_out"] == {}


def test_each_worker_has_its_own_randomness(box, python):
    box.install("lib", "import random; generator = random.Random(); seeded = random.Random(1)")
    script(
        box,
        """
        import multiprocessing, random, lib, numpy, numpy.random, torch
        print(random.random())
        print(numpy.random.rand())
        print(torch.rand(1).item())
        print(lib.generator.random())
        print(bytes(multiprocessing.current_process().authkey))
        print(lib.seeded.random())
        """,
    )
    _, (first, second) = launch(box, "--python", python, "train.py")
    assert [a == b for a, b in zip(first, second, strict=True)] == [False] * 5 + [True]
    assert box.json("status")["left_out"] == {}


def test_torchs_defaults_before_an_import(box, python):
    box.install("lib", "import torch; V = torch.ones(1).dtype")
    script(box, "import torch\ntorch.set_default_dtype(torch.float64)\nimport lib\nprint(lib.V)")
    for _ in range(2):
        assert launch(box, "--python", python, "train.py")[1] == alike("torch.float64")


def test_data_loader_processes_and_compilation_in_a_warm_worker(box, python):
    box.script("""
        import torch
        from torch.utils.data import DataLoader

        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters())
        forward = torch.compile(model, backend="eager", fullgraph=True)
        step = torch.compile(optimizer.step, backend="eager")
        for batch in DataLoader(torch.randn(24, 2), batch_size=2, shuffle=True, num_workers=2):
            forward(batch).sum().backward()
            step()
        print(model.weight.tolist(), torch._dynamo.utils.counters["stats"]["unique_graphs"])
    """)
    plain = box.execute(python, "train.py").out.splitlines()
    for _ in range(2):
        result = box.run("--python", python, "train.py")
        assert result.lines() == plain and "warm start" in result.err
        assert "redoing" not in result.err
