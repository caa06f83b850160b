"""Replicated state outlives a node, and reaches one that joins."""

import re

import pytest

from support import resuming
from support.resuming import CHECKPOINT, LIGHTNING, TRAINER, settings

pytestmark = [pytest.mark.slow, pytest.mark.quick_exit]


def steps_so_far(launcher):
    return [int(step) for step in re.findall(r"\[0\] step (\d+)", launcher.so_far().out)]


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(CHECKPOINT, id="checkpoint"),
        pytest.param(TRAINER, id="trainer"),
        pytest.param(LIGHTNING, id="lightning", marks=pytest.mark.soak),
    ],
)
def test_a_lost_node_and_a_new_one(box, script):
    options = {} if script == CHECKPOINT else {"max_steps": 10**6}
    env = settings("found", PAUSE="0.4", EPOCHS="1000000", OPTIONS=options)
    arguments = ("--nodes", "2:3", "--resume", "--grace", 5, script)
    first = box.node("--node-rank", 0, *arguments, env=env)
    others = [box.node("--node-rank", rank, *arguments, env=env) for rank in (1, 2)]
    first.wait_for("3 workers")
    first.wait_for("[0] step", len(steps_so_far(first)) + 8)
    before = len(resuming.resumed_steps(first.so_far()))
    others[0].signal_all(9)
    first.wait_for("resumed at step", before + 1)
    lost = re.findall(r"from a snapshot in memory; (no|\d+) step", first.so_far().err)[-1]
    assert lost == "no" or int(lost) <= 3
    first.wait_for("[0] step", len(steps_so_far(first)) + 3)
    reached = steps_so_far(first)[-1]
    joiner = box.node("--node-rank", 1, *arguments, env=env)
    first.wait_for("resumed at step", before + 2)
    first.wait_for("[0] step", len(steps_so_far(first)) + 3)
    assert resuming.resumed_steps(first.so_far())[-1] >= reached - 3
    box.paceline("stop", first.run_id)
    for launcher in (first, others[1], joiner):
        launcher.finish(143)


def test_a_node_that_takes_anothers_place_gets_the_state_from_a_peer(box):
    box.script("""
        import helpers, torch, torch.distributed as dist
        from paceline.train import Checkpoint
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3))
        optimizer = torch.optim.Adam(model.parameters())
        checkpoint = Checkpoint(model=model, optimizer=optimizer)
        def show():
            moments = [x["exp_avg"].tolist() for x in optimizer.state.values()]
            print(checkpoint.steps, [x.tolist() for x in model.parameters()], moments)
        if not checkpoint.resumed:
            model(torch.ones(3)).sum().backward()
            optimizer.step()
            checkpoint.step()
        show()
        dist.barrier()
        helpers.mark(f"shown-{helpers.attempt}-{helpers.rank}")
        helpers.until("shown-1-0", "shown-1-3")
    """)
    arguments = ("--nodes", 2, "--procs", 2, "train.py")
    first, second = (box.node("--node-rank", rank, *arguments) for rank in (0, 1))
    box.marked("shown-0-3")
    second.signal_all(9)
    third = box.node("--node-rank", 1, *arguments).finish()
    before, after = first.finish().lines()
    assert before.startswith("1 [") and [before] == [after] == third.lines(2) == third.lines(3)
