"""Ranks whose weights differ, and ranks whose weights are meant to."""

import sys

import pytest

from paceline.agent.decisions.drift import DriftCheck
from paceline.agent.formats.reports import WeightSample

SCRIPT = """
    import contextlib, os, sys, torch, helpers
    import torch.distributed as dist
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.nn.parallel import DistributedDataParallel as DDP

    dist.init_process_group("gloo")
    torch.manual_seed(helpers.rank)
    for case in sys.argv[1:]:
        net = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
        net[1].requires_grad_(case != "thawed")
        if case == "ignored":
            DDP._set_params_and_buffers_to_ignore_for_model(net, ["2.weight"])
        groups = [dist.new_group([rank]) for rank in range(2)]
        ddp = DDP(net, process_group=groups[helpers.rank] if case == "apart" else None)
        if case == "hook":
            state = local.PostLocalSGDState(None, groups[helpers.rank], 0)
            ddp.register_comm_hook(state, local.post_localSGD_hook)
        optimizer = torch.optim.Adam(net.parameters())
        if case == "zero":
            optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam)
        probe = torch.nn.Linear(4, 1)
        probes = torch.optim.SGD(probe.parameters())
        for step in range(20):
            if step == 5:
                net.requires_grad_(True)
            if helpers.rank == 0:
                probe(torch.ones(4)).backward()
                probes.step()
            with ddp.no_sync() if case == "local" else contextlib.nullcontext():
                (net if case == "bypassed" else ddp)(torch.randn(4)).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    ddp = DDP(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(ddp.parameters())
    for _ in range(4):
        with ddp.join():
            for _ in range(2 + helpers.rank):
                ddp(torch.randn(4)).sum().backward()
                optimizer.step()
    print(dist.group.WORLD._get_sequence_number_for_group(), flush=True)
    helpers.mark(f"done-{os.environ['MASTER_PORT']}-{helpers.rank}")
    helpers.until(f"done-{os.environ['MASTER_PORT']}-{1 - helpers.rank}")
    os._exit(0)  # gloo's teardown can deadlock just after a collective
"""


@pytest.mark.slow
@pytest.mark.parametrize(("case", "name"), [("bypassed", "0.weight"), ("thawed", "1.weight")])
def test_drift_is_warned_of_once_with_the_ranks_and_the_parameter(box, case, name):
    box.script(SCRIPT)
    result = box.run("--procs", 2, "train.py", "plain", case, case)
    assert result.err.count("drifted apart") == 1, result
    assert f"of rank 1 differ from those of rank 0, first in {name}." in result.err


@pytest.mark.slow
def test_weights_that_are_meant_to_differ_raise_no_alarm_and_no_collective_is_added(box):
    box.script(SCRIPT)
    cases = ("plain", "ignored", "apart", "hook", "zero", "local")
    result = box.run("--procs", 2, "train.py", *cases)
    assert "drifted" not in result.err, result
    launch = ("torch.distributed.run", "--standalone", "--nproc-per-node", 2, "train.py", *cases)
    assert result.lines()[0] * 2 == box.execute(sys.executable, "-m", *launch).out.replace("\n", "")


def warnings(*values_by_rank):
    check, size = DriftCheck(), len(values_by_rank)
    samples = [
        WeightSample("", 8, rank, size, values, [] if rank else ["a", "b"])
        for rank, values in enumerate(values_by_rank)
    ]
    return list(filter(None, map(check.add, reversed(samples))))


def test_the_minority_is_named_and_rounding_is_no_drift():
    assert warnings([1.0, 2.0], [1.0, 2.0000001], [1.0, 2.0]) == []
    (text,) = warnings([1.0, 2.1], [1.0, 2.0], [1.0, 2.0])
    assert "of rank 0 differ from those of ranks 1" in text and "first in b." in text
