"""What is told of a run while it goes: the live view, and slow ranks."""

import random
import re

import pytest

from paceline.agent.decisions.slow_ranks import Lateness
from paceline.cli.live import standing
from paceline.runs.history import History
from support.sandbox import wait_for
from support.terminal import Terminal

STEPPING = """
    import helpers, os, time
    from paceline.train import metric
    for line in range(40 * (helpers.rank == 0)):
        print("line", line)
    while not os.path.exists("pause"):
        metric(loss=0.25, **{"wide" * 30: 1})
        time.sleep(0.01)
    helpers.until("done")
"""


@pytest.mark.slow
def test_the_live_view_stays_under_the_output_and_leaves_no_trace(box):
    box.script(STEPPING)
    setup = "until [ -e go ]; do sleep 0.01; done"
    terminal = Terminal(box, "--nodes=2", "--setup", setup, "train.py")
    wait_for(lambda: terminal.footer()[1:] == ["waiting for: the set-up and the imports"])
    box.mark("go")
    pattern = (
        r"running, \d+s, attempt 0, 2 nodes, step \d+, [\d.]+ steps/s\nloss 0.25  wide\w+\.\.\."
    )
    wait_for(lambda: re.fullmatch(pattern, "\n".join(terminal.footer())))
    assert terminal.rows()[-20:] == [f"[0] line {line}" for line in range(20, 40)]
    box.mark("pause")
    wait_for(lambda: "waiting for: a step (the last was" in "".join(terminal.footer()))
    assert "run: paceline stacks" in box.paceline("why").out
    assert re.search(r"waiting for +a step", box.paceline("status").out)
    box.mark("done")
    assert terminal.finish() == 0 and terminal.footer() == []
    assert terminal.rows()[-2] == "[0] line 39" and "succeeded" in terminal.rows()[-1]


@pytest.mark.slow
def test_with_no_color_or_no_terminal_it_is_plain_lines(box):
    box.script(STEPPING)
    terminal, piped = Terminal(box, "train.py", env={"NO_COLOR": "1"}), box.start("train.py")
    pattern = r"paceline: running, \d+s, attempt 0, 1 node, step \d+, [\d.]+ steps/s; loss 0.25"
    wait_for(lambda: terminal.rows() and re.search(pattern, terminal.raw.decode()), pause=0.1)
    wait_for(lambda: re.search(pattern, piped.so_far().err))
    box.mark("pause")
    box.mark("done")
    assert terminal.finish() == 0 and b"\x1b" not in terminal.raw + piped.finish().stderr


@pytest.mark.parametrize(("attempts", "words"), [(1, "step 16"), (2, "16 steps in this attempt")])
def test_after_a_restart_the_count_of_steps_is_not_given_as_the_scripts_step(attempts, words):
    history = History(state="running", attempts=attempts, steps=16)
    assert standing(history, created=0)[0].endswith(f"1 node, {words}")


def test_the_view_stays_under_an_open_line_and_escapes_do_not_hide_the_cause(box):
    box.script("""
        import helpers
        print("Loading...", end="")
        helpers.until("done")
        print("\\x1b[8m\\x1b(0")
        raise ValueError
    """)
    terminal = Terminal(box, "train.py")
    wait_for(lambda: terminal.rows()[-1:] == ["[0] Loading..."] and terminal.footer())
    box.mark("done")
    assert terminal.finish() == 1
    before_the_cause = terminal.raw.partition(b"attempt 0 failed")[0].rpartition(b"\n")[2]
    assert b"\x1b[0m\x1b(B" in before_the_cause


def sampled(lateness, chance, shares, samples):
    """`shares`: of its time that each rank spends before the step's collective."""
    for rank, share in enumerate(shares):
        before = sum(chance.random() < share for _ in range(samples))
        lateness.add(rank, [before, samples - before])
    return lateness.slow_rank()


@pytest.mark.parametrize("samples", [30, 100, 1000])
def test_equal_ranks_and_two_slow_ones_name_nobody(samples):
    chance = random.Random(0)
    for shares in ([0.5] * 2, [0.5] * 8, [0.1, 0.8, 0.8]):
        named = [sampled(Lateness(len(shares)), chance, shares, samples) for _ in range(200)]
        assert sum(map(bool, named)) <= 1


def test_a_rank_that_has_recovered_is_forgiven():
    lateness, chance = Lateness(3), random.Random(0)
    assert sampled(lateness, chance, [0.3, 0.3, 0.9], 5000) == (2, pytest.approx(0.6, abs=0.03))
    assert not [sampled(lateness, chance, [0.9] * 3, 1000) for _ in range(10)][-1]


@pytest.mark.slow
def test_a_slow_rank_on_another_node_is_named_with_its_share(box):
    box.script("""
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        optimizer, done = torch.optim.SGD(model.parameters(), 0), torch.zeros(1)
        while not done:
            time.sleep(0.4 if dist.get_rank() == 2 else 0.1)
            model(torch.ones(2)).sum().backward()
            dist.all_reduce(done.fill_(os.path.exists("done")))
            optimizer.step()
        del model
        dist.destroy_process_group()
    """)
    nodes = [
        box.node("--nodes=2", f"--node-rank={n}", f"--procs={2 - n}", "train.py") for n in (0, 1)
    ]
    run = nodes[0].run_id

    def named():
        slow = box.json("status", run)["slow_rank"]
        assert not slow or slow["rank"] == 2
        return slow and 0.6 <= slow["share"] <= 0.9

    wait_for(named, pause=0.5)
    box.mark("done")
    for node in nodes:
        node.finish()
    assert "rank 2 keeps the others waiting for" in box.paceline("status", run).out
    assert "rank 2 keeps the others waiting for" in box.paceline("report", run, "--output=-").out
