"""Failures under the real NCCL. One GPU is enough for those with one rank."""

import pytest

from support.sandbox import PACELINE

pytestmark = pytest.mark.gpu

TRAINING = """
    import datetime, os, time
    import torch, torch.distributed as dist

    def load_batch():
        {fault}

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=datetime.timedelta(seconds={timeout}))
    for step in range(100):
        if step == 5 and dist.get_rank() == dist.get_world_size() - 1:
            load_batch()
        loss = torch.ones(8, device="cuda")
        dist.all_reduce(loss)
        loss.sum().item()
"""


def cause(box, ranks, fault, *options, timeout=600):
    import torch

    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    del box.env["CUDA_VISIBLE_DEVICES"]
    box.script(TRAINING.format(fault=fault, timeout=timeout))
    # Not `box.run`, which refuses our frames in the output. NCCL prints a stack of its own.
    assert box.execute(PACELINE, "run", "--procs", ranks, *options, "train.py", code=None).code
    why = box.json("why")
    assert why["rank"] == ranks - 1
    return why


def test_a_hang(box):
    why = cause(box, 2, "time.sleep(600)", "--hang-timeout", 10)
    assert "in load_batch" in why["message"] and "in all_reduce of 8 float32" in why["message"]


def test_the_watchdogs_abort_names_the_rank_that_was_waited_for(box):
    why = cause(box, 2, "time.sleep(600)", timeout=20)
    assert "a collective timed out" in why["message"] and "in load_batch" in why["traceback"]


def test_a_kernel_that_never_ends_fires_the_watchdog(box):
    why = cause(box, 1, "torch.cuda._sleep(10**12)", timeout=20)
    assert why["kind"] == "hang" and "Suspect a device" in why["message"]


def test_out_of_memory_is_one_line(box):
    why = cause(box, 1, "torch.empty(2**42, device='cuda')")
    assert "CUDA out of memory" in why["message"] and why["message"].endswith("is free.")


def test_a_device_side_assertion_is_one_line(box):
    fault = "torch.ones(2, device='cuda')[torch.tensor([9], device='cuda')].item()"
    why = cause(box, 1, fault)
    assert "Assertion" in why["message"] and "\n" not in why["message"]
