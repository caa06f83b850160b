"""Hangs in unchanged scripts, and `paceline stacks`."""

import pytest

from paceline.agent.decisions import hangs
from paceline.agent.formats.reports import Position, RankSnapshot
from support.sandbox import wait_for

TRAINING = """
    import ctypes, os, signal, threading, time
    import torch, torch.distributed as dist

    def load_batch():
        {fault}

    def log_loss():
        dist.all_reduce(torch.ones(1))

    def train():
        for step in range(10**9):
            dist.all_reduce(torch.ones(1))
            faulty = step == 5 and dist.get_rank() == 1
            if faulty:
                load_batch()
            if step == 5 and not (faulty and {skips}):
                log_loss()
            dist.barrier()

    dist.init_process_group("gloo")
    train()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        pytest.param("time.sleep(999)", "is in load_batch (train.py:5)", id="sleeps"),
        pytest.param(
            "(lock := threading.Lock()).acquire(); lock.acquire()",
            "is in load_batch",
            id="deadlocks",
        ),
        pytest.param(
            "[*map(ctypes.PyDLL(None).pthread_mutex_lock, [ctypes.c_buffer(64)] * 2)]",
            "load_batch (train.py:5) and does not answer",
            id="holds-the-gil",
        ),
        pytest.param("os.kill(os.getpid(), signal.SIGSTOP)", "stopped by a signal", id="stopped"),
        pytest.param("pass", "Rank 1 calls barrier, at train (train.py:18)", id="skips"),
    ],
)
def test_the_rank_that_the_others_wait_for_is_named(box, fault, said):
    box.script(TRAINING.format(fault=fault, skips=fault == "pass"))
    result = box.run("--procs", 3, "--hang-timeout", 3, "train.py", code=1)
    why = box.json("why")
    assert (why["kind"], why["rank"]) == ("hang", 1)
    assert said in why["message"]
    assert ("Ranks 0, 2 call all_reduce" if fault == "pass" else "0, 2 wait for it") in result.err
    assert ("train.py" in why["traceback"]) != ("SIGSTOP" in fault)


@pytest.mark.slow
def test_output_is_progress_and_a_hang_on_another_node_restarts_the_job(box):
    box.script("""
        import helpers, time
        for step in range(15):  # for longer than the timeout
            print(step)
            time.sleep(0.2)
        if helpers.attempt == 0 and helpers.rank == 1:
            helpers.forever()
    """)
    result = box.run("--nodes", 2, "--hang-timeout", 2, "--max-restarts", 1, "train.py")
    assert result.lines(1) == list(map(str, range(15))) * 2
    why = box.json("why")
    assert (why["kind"], why["rank"], why["node"]) == ("hang", 1, 1)


@pytest.mark.slow
def test_a_slow_start_is_no_hang_and_a_metric_is_progress(box):
    box.script("""
        import time
        from paceline.train import metric
        time.sleep(3)
        for step in range(15):
            metric(step=step, bad=float("nan"))
            time.sleep(0.2)
    """)
    box.run("--hang-timeout", 2, "--python", "/usr/bin/python3", "train.py")  # it has no Paceline
    assert box.json("status")["metrics"] == {"step": 14, "bad": None}


@pytest.mark.parametrize(
    "noise",
    ["warnings.warn('this is deprecated')", "print('[WARNING] no compiler')", "import chatty"],
)
def test_a_warning_starts_no_clock(box, noise):
    box.install("chatty", "import sys\nprint('could not find a driver', file=sys.stderr)")
    box.script(f"import time, warnings\n{noise}\ntime.sleep(2.5)")
    result = box.run("--cold", "--hang-timeout", 1, "train.py")
    assert "[0] " in result.out + result.err and box.json("why") is None


def test_a_log_on_standard_error_starts_the_clock(box):
    box.script("""
        import helpers, logging, time
        logging.basicConfig(level=logging.INFO)
        for step in range(10):
            logging.info("step %d", step)
            time.sleep(0.1)
        helpers.forever()
    """)
    box.run("--hang-timeout", 1, "train.py", code=1)
    assert box.json("why")["kind"] == "hang"


EVALUATION = """
    import helpers, torch, torch.distributed as dist
    def evaluate():
        helpers.mark("evaluating")
        helpers.until("go")
    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 0:
        evaluate()
    dist.barrier()
    dist.destroy_process_group()
"""


def test_stacks_of_a_live_run(box):
    box.script(EVALUATION)
    launcher = box.start("--nodes", 2, "--procs", 2, "train.py")
    box.marked("evaluating")
    wait_for(lambda: [g["ranks"] for g in box.json("stacks")["groups"]] == [[0], [1, 2, 3]])
    first, rest = box.paceline("stacks").out.split("ranks 1-3:\n")
    assert first.startswith("rank 0:") and "in evaluate" in first and "in barrier" in rest
    box.mark("go")
    launcher.finish()
    assert "has ended" in box.paceline("stacks", code=2).err


def test_a_look_at_the_stacks_keeps_none_of_the_scripts_objects_alive(box):
    box.script("""
        import helpers, weakref
        class Batch: pass
        def train():
            batch, step = Batch(), 1
            alive = weakref.ref(batch)
            helpers.mark("up")
            helpers.until("go")
            del batch
            assert alive() is None
        def main(option):
            options = locals()
            train()
            assert options["option"] == option
        main(7)
    """)
    launcher = box.start("train.py")
    box.marked("up")
    assert "in train" in box.paceline("stacks").out
    box.mark("go")
    launcher.finish()


@pytest.mark.slow
def test_with_no_timeout_a_long_evaluation_is_told_of_and_lives(box):
    box.script(EVALUATION)
    launcher = box.start("--procs", 2, "train.py")
    wait_for(lambda: "warning: no progress" in launcher.so_far().err, timeout=200)
    assert "rank 0 is in until" in box.paceline("why").out and box.json("why") is None
    box.mark("go")
    err = launcher.finish().err
    assert "rank 0 is in until" in err and "in evaluate" in err
    assert box.json("status")["attempts"] == 1 and "no progress" not in box.paceline("why").out


def test_a_warning_keeps_the_users_own_frames_however_deep_the_library_is():
    ranks = [RankSnapshot(0, position=Position("every frame", brief="own frames"))]
    ranks.append(RankSnapshot(1, position=Position("from faulthandler")))
    stacks = [group.stack for group in hangs.grouped(ranks, brief=True)]
    assert stacks == ["own frames", "from faulthandler"]
    assert hangs.grouped(ranks)[0].stack == "every frame"


@pytest.mark.slow
def test_a_slow_exit_after_the_script_has_ended_is_no_hang(box):
    box.script("""
        import atexit, time
        from paceline.train import metric
        metric(loss=1)
        atexit.register(time.sleep, 4)
    """)
    box.run("--hang-timeout", 1, "train.py")
    assert box.json("why") is None
