"""After a failure the survivors' state is taken, but only where it is known to be whole."""

import shutil

import pytest

from support import journals
from support.journals import FIXTURES, Journal, follow, unbroken

pytestmark = [pytest.mark.slow, pytest.mark.quick_exit]

SNAPSHOT, SURVIVED = 1, 7


@pytest.fixture(autouse=True)
def _scripts(box):
    journals.copy_scripts(box.work)
    shutil.copy(FIXTURES / "resume/late_cuda.py", box.work)


@pytest.mark.parametrize(
    ("case", "like", "resumed_at"),
    [
        ("hang", "plain", [SURVIVED]),
        ("stuck_gpu", "plain", [SURVIVED]),
        ("aborted_gpu", "plain", [SNAPSHOT]),
        ("in_the_update", "plain", [SNAPSHOT]),
        ("own_optimizer", "plain", [SNAPSHOT, 10]),
        ("sparse_write", "sparse_write", [SNAPSHOT]),
        ("rare_write", "rare_write", [SNAPSHOT]),
        ("hidden_in_the_update", "hidden_in_the_update", [SNAPSHOT, 0]),
        ("hidden_in_a_hook", "hidden_in_a_hook", [SNAPSHOT, 0]),
        ("power_sgd", "power_sgd", [0]),
        ("accumulating", "accumulating", [SURVIVED]),
        ("hidden_in_the_last_pass", "hidden_in_the_last_pass", [SURVIVED, SNAPSHOT, 0]),
    ],
)
def test_it_ends_as_if_unbroken(box, case, like, resumed_at):
    limits = ("--max-restarts", 2, *(("--hang-timeout", 4) if case == "hang" else ()))
    found = follow(box, "run", "--procs", 2, *limits, "survivors.py", case, faults="kill")
    assert found.beginnings()[1:] == resumed_at, found.result
    expected = unbroken("--procs", 2, "survivors.py", like)
    assert [found.results()[case, x] for x in (0, 1)] == [expected[like, x] for x in (0, 1)]


def test_a_job_that_fails_for_good_continues_from_the_survivors_state(box):
    follow(box, "run", "--procs", 3, "survivors.py", "plain", faults="kill", code=137)
    assert follow(box, "restart").beginnings() == [SURVIVED]
    assert box.json("status")["verified"] == "exact"


def test_state_that_fails_its_proof_gives_way_to_the_snapshot_before_it(box):
    script = box.work / "survivors.py"
    write = "if step == 8:\n            network[0].weight.data[20, 3] += 1\n"
    journals.edit(script, "optimizer.zero_grad()\n", f"optimizer.zero_grad()\n        {write}")
    line = ("run", "--procs", 2, "--max-restarts", 1, script.name)
    found = follow(box, *line, "first", faults="kill")
    assert found.beginnings() == [0, SURVIVED, SNAPSHOT], found.result
    assert found.results()["first", 1] == follow(box, *line, "second").results()["second", 1]


def test_a_lost_node_costs_no_step(box):
    journal = Journal(box, "kill")
    line = ("--nodes", 2, "survivors.py", "hang")
    first, second = (box.node("--node-rank", x, *line, env=journal.env) for x in (0, 1))
    journal.wait_for(lambda: journal.entries("hang"), first)
    second.signal_all(9)
    box.node("--node-rank", 1, *line, env=journal.env).finish()
    result = first.finish()
    assert journal.beginnings() == [0, SURVIVED], result
