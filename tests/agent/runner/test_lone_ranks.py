"""Ranks that each train alone."""

import os

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.quick_exit]

WARNING = "ranks trains alone"
STEPS = """
    import helpers, torch, torch.distributed as dist
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    optimizer.step()
    {after_one_step}
    for step in range({more}):
        optimizer.step()
    {ending}
"""


def script(box, after_one_step="pass", more=5, ending="pass"):
    box.script(STEPS.format(after_one_step=after_one_step, more=more, ending=ending))


def test_it_is_said_once_for_all_ranks_and_attempts(box):
    script(box, ending="assert helpers.attempt or helpers.rank")
    result = box.run("--cold", "--procs", 2, "--max-restarts", 1, "train.py")
    assert result.err.count(f"warning: each of the 2 {WARNING}") == 1
    assert "init_process_group" in result.err
    assert result.err.index(WARNING) < result.err.index("attempt 0 failed")


@pytest.mark.parametrize("more", [0, 10**9])
def test_it_fails_a_job_whose_workers_the_user_did_not_ask_for(box, more):
    script(box, more=more)
    box.write("bin/nvidia-smi", "#!/bin/sh\n" + "echo GPU 0: a\n" * 2, executable=True)
    env = {"PATH": f"{box.work}/bin:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0,1"}
    box.run("--cold", "--max-restarts", 3, "train.py", env=env, code=1)
    message = box.json("why")["message"]
    assert WARNING in message and "--procs 1" in message and "--procs 2" in message
    assert box.json("status")["restarts"] == 0


def test_a_very_short_job_gets_it_at_its_end(box):
    script(box, more=0)
    assert WARNING in box.run("--cold", "--procs", 2, "train.py").err


def test_ranks_may_join_after_a_step(box):
    join = "dist.init_process_group('gloo', 'file://' + os.path.abspath('store'), **place)"
    place = "import os; place = dict(rank=helpers.rank, world_size=2)"
    script(box, f"{place}; {join}", ending="dist.barrier(); dist.destroy_process_group()")
    assert WARNING not in box.run("--cold", "--procs", 2, "train.py").err


def test_another_framework_joins_them_in_its_own_way(box):
    script(box)
    assert WARNING not in box.run("--cold", "--procs", 2, "--framework", "jax", "train.py").err


def test_accelerate_on_cpus_and_the_remedy(box):
    box.script("""
        import torch
        from accelerate import Accelerator
        accelerator = Accelerator()
        model = torch.nn.Linear(4, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for step in range(3):
            accelerator.backward(model(torch.randn(2, 4)).sum())
            optimizer.step()
        print(accelerator.num_processes)
        accelerator.end_training()
    """)
    alone = box.run("--cold", "--procs", 2, "train.py")
    assert alone.lines() == ["1"] and "--env ACCELERATE_USE_CPU=true" in alone.err
    joined = box.run("--cold", "--procs", 2, "--env", "ACCELERATE_USE_CPU=true", "train.py")
    assert joined.lines() == ["2"] and WARNING not in joined.err
