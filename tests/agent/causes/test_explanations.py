"""Hangs and native errors in real processes. The calls are gloo's, and NCCL's lines are printed."""

import os
import shutil

import pytest

from support.hangs import INPUTS, play
from support.mounts import with_a_tmpfs
from support.sandbox import wait_for

HANG_TIMEOUT = ("--hang-timeout", 3)


@pytest.mark.slow
def test_groups_that_never_form_and_pipelines(box):
    expected = {
        "init_hang.py port": ("hang", 2, "its port is", "on rank 2, but", "on ranks 0-1"),
        "init_hang.py late": ("hang", 2, "Ranks 0-1 wait for rank 2 in init_process_group"),
        "init_hang.py silent": ("hang", 2, "time.sleep(3600)"),
        "send_recv.py cross": ("hang", [1, 2], "Rank 1 waits in recv of 4 float32 from rank 2"),
        "send_recv.py stage": ("hang", 1, "Rank 0 waits in send", "Rank 2 waits in recv"),
        "send_recv.py blocking": ("hang", 1, "ranks 0, 2 wait for it"),
    }
    failures = play(box, 3, expected, *HANG_TIMEOUT, healthy="send_recv.py healthy")
    assert all("dist.recv(x, 3 - rank)" in x["traceback"] for x in failures[3]["suspects"])
    assert "dist.recv(x, 3 - rank)" in box.paceline("why").out
    assert "dist.recv(x, 3 - rank)" in box.paceline("report", "--output=-").out


@pytest.mark.slow
def test_calls_that_return_at_once_as_under_nccl(box):
    expected = {
        "async_hang.py one": (
            "hang",
            3,
            "in load_batch",
            "Ranks 0-2 wait for rank 3 in all_reduce",
        ),
        "async_hang.py chain": ("hang", 3, "Rank 0 waits for rank 1", "in the group of ranks 2-3"),
    }
    play(box, 4, expected, *HANG_TIMEOUT, healthy="async_hang.py p2p")


@pytest.mark.slow
def test_with_no_hang_timeout(box):
    expected = {
        "group_timeout.py": ("hang", 2, "a collective timed out", "in fetch_first_shard"),
        "native_errors.py watchdog-sleeps": ("hang", 1, "a collective timed out", "in load_batch"),
        "native_errors.py watchdog-aborts": ("hang", 1, "a collective timed out", "in load_batch"),
        "reported/barrier_in_finally.py": ("exception", 1, "KeyError: 'label' (and then hung"),
    }
    play(box, 3, expected)


@pytest.mark.slow
def test_native_errors_keep_their_reason(box):
    expected = {
        "native_errors.py ecc-abort": ("hardware", 1, "uncorrectable ECC", "in fault"),
        "native_errors.py ecc-raised": ("hardware", 1, "on GPU 5 of "),
        "native_errors.py ecc-in-nccl": ("hardware", 1, "uncorrectable NVLink"),
        "native_errors.py heap": ("signal", 1, "SIGABRT: free(): invalid pointer", "in fault"),
        "native_errors.py memory": ("exception", 1, "Tried to allocate 2.00 GiB"),
        "native_errors.py assertion": (
            "exception",
            1,
            "in the kernel nll_loss_kernel (Loss.cu:250)",
        ),
    }
    *_, memory, assertion = play(box, 3, expected, "--env", "CUDA_VISIBLE_DEVICES=4,5,6")
    assert memory["message"].endswith("1.20 GiB is free.")
    assert "\n" not in assertion["message"] and "t < n_classes" in assertion["message"]


@pytest.mark.parametrize("rows", [200, 50])
def test_sizes_that_differ_blame_the_odd_rank_or_nobody(box, rows):
    result = box.run("--procs", 3, INPUTS / "shapes.py", rows, code=1)
    why = box.json("why")
    assert why["rank"] == 1 or 1 in [suspect["rank"] for suspect in why["suspects"]]
    assert "sizes differ" in why["message"] and "op.preamble.length" in why["message"]
    assert "all_reduce of 100x30 float32" in result.err
    assert "dist.all_reduce(torch.ones(rows, 30))" in box.paceline("why").out


@pytest.mark.slow
def test_loaders(box):
    expected = {
        "loader_stuck.py": ("hang", 1, "its DataLoader process", "in read_from_slow_disk"),
        "loader_dies.py segv": ("exception", 1, "DataLoader"),
        # torch notices this death in one of three ways.
        **{f"loader_dies.py kill {n}": ("exception", 1, "was killed by SIGKILL") for n in range(6)},
    }
    failures = play(box, 2, expected, *HANG_TIMEOUT)
    assert not any("paceline/agent" in failure["traceback"] for failure in failures)


@pytest.mark.slow
def test_a_loader_that_runs_out_of_shared_memory(box, need):
    command = f"$paceline run --procs 2 --hang-timeout 20 {INPUTS}/loader_dies.py shm || true"
    with_a_tmpfs(box, need, "/dev/shm", "8m", command)
    why = box.json("why")
    assert why["rank"] == 1 and "ran out of shared memory: /dev/shm holds 8 MiB" in why["message"]


@pytest.mark.slow
def test_nodes_that_disagree(box):
    nodes = []
    for node, change in enumerate(["LR = 0.01", "LR = 0.5"]):
        source = (INPUTS / "nodes_differ.py").read_text().replace("LR = 0.01", change)
        script = box.write(f"{node}/train.py", source.replace('"step.txt"', f'"{node}/step.txt"'))
        box.write("0/step.txt", "10")
        nodes.append(box.node("--nodes=2", f"--node-rank={node}", *HANG_TIMEOUT, script))
    for node in nodes:
        err = node.finish(1).err
        assert err.count("warning: the nodes run different code: train.py differs") == 1
        assert "different numbers of steps" in err and "`step`: 10 on rank 1; 19 on rank 0" in err


def test_only_a_module_that_both_nodes_load_is_compared(box):
    nodes = []
    for node in range(2):
        box.write(f"{node}/model.py", f"WIDTH = {node}")
        box.write(f"{node}/only_{node}.py", "")
        script = box.write(f"{node}/train.py", "import helpers\n__import__(f'only_{helpers.rank}')")
        script.write_text(script.read_text() + "\nimport model\n")
        shutil.copy(box.work / "helpers.py", script.parent)
        nodes.append(box.node("--nodes=2", f"--node-rank={node}", script))
    assert "the module model differs" in nodes[0].finish().err
    nodes[1].finish()


def test_with_no_token_a_module_that_differs_fails_the_job_at_once(box):
    nodes, options = [], ("--nodes=2", "--max-restarts=5")
    for node in range(2):
        box.write(f"{node}/model.py", f"WIDTH = {node}")
        script = box.write(f"{node}/train.py", "import model")
        nodes.append(box.node(*options, f"--node-rank={node}", script, env={"PACELINE_TOKEN": ""}))
    for node in nodes:
        err = node.finish(1).err
        assert "the module model differs between node 0" in err and "attempt 1" not in err


def test_an_edit_during_the_training_is_no_difference_between_nodes(box):
    box.write("model.py", "WIDTH = 0")
    box.script("""
        import helpers, model
        helpers.mark(str(helpers.rank))
        helpers.until(f"go{helpers.rank}")
    """)
    nodes = [
        box.node("--nodes=2", f"--node-rank={node}", "train.py", env={"PACELINE_TOKEN": ""})
        for node in range(2)
    ]
    last, first = box.marked("0"), box.marked("1")
    box.mark("go1")
    wait_for(lambda: not os.path.exists(f"/proc/{first}"), "rank 1 to end")
    box.write("model.py", "WIDTH = 1")
    assert os.path.exists(f"/proc/{last}")
    box.mark("go0")
    assert not any("differs" in node.finish().err for node in nodes)


@pytest.mark.parametrize(
    ("holder", "said"),
    [
        ("threading.Thread(target=upload, name='uploader')", "its thread 'uploader'"),
        ("multiprocessing.get_context('fork').Process(target=upload)", "its child process"),
        ("multiprocessing.get_context('spawn').Process(target=upload)", "its child process"),
    ],
)
def test_what_keeps_a_finished_script_from_exiting_shows_its_stack(box, holder, said):
    box.script(f"""
        import helpers, multiprocessing, threading
        def upload():
            helpers.until("go")
        if __name__ == "__main__":
            {holder}.start()
            helpers.mark("up")
    """)
    launcher = box.start("train.py")
    box.marked("up")
    wait_for(lambda: "in upload" in box.paceline("stacks").out.partition(f"Stack of {said}")[2])
    box.mark("go")
    launcher.finish()


@pytest.mark.parametrize(
    "work",
    [
        "import multiprocess as m; (p := m.Process(target=tokenize, args=[2])).start(); p.join()",
        "import multiprocess as m; m.get_context('spawn').Pool(3).map(tokenize, range(3), 1)",
        "import multiprocessing as m; m.Manager(), m.Pool(3).map(tokenize, range(3), 1)",
        "import concurrent.futures as f; list(f.ProcessPoolExecutor(3).map(tokenize, range(3)))",
        pytest.param(
            "import joblib; joblib.Parallel(2)(map(joblib.delayed(tokenize), range(3)))",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "from datasets import Dataset; Dataset.from_dict({'n': [0, 2]})"
            ".map(tokenize, input_columns='n', num_proc=2)",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_stuck_process_of_a_pool_shows_its_stack(box, work):
    box.script(f"""
        def tokenize(number):
            import helpers
            if number == 2:
                helpers.mark("stuck")
                helpers.forever()
        if __name__ == "__main__":
            {work}
    """)
    launcher = box.start("train.py")
    heading = f"Stack of its child process {box.marked('stuck')}:"
    wait_for(lambda: "in tokenize" in box.paceline("stacks").out.partition(heading)[2], timeout=60)
    launcher.process.terminate()
    launcher.finish(143)


def test_a_crash_of_faulthandler_does_not_hide_an_abort(box):
    box.script("""
        import faulthandler, os, signal, sys
        print("  what():  the real reason", file=sys.stderr)
        faults = next(x for x in range(100, 110) if os.readlink(f"/proc/self/fd/{x}")[:4] == "pipe"
                      and open(f"/proc/self/fdinfo/{x}").read().split()[3][-1] == "1")
        os.write(faults, b"Fatal Python error: Aborted\\n\\n")
        os.kill(os.getpid(), signal.SIGSEGV)
    """)
    assert "SIGABRT: the real reason" in box.run("train.py", code=134).err


@pytest.mark.slow
def test_a_replayed_graph_is_progress(box):
    box.script("""
        import time, torch
        from paceline.train import metric
        torch._C._CUDAGraph.replay = lambda graph: None  # a CPU build has only the name
        graph = object.__new__(torch.cuda.CUDAGraph)
        graph._tracker = None
        metric(loss=1)
        for _ in range(40):
            graph.replay()
            time.sleep(0.1)
    """)
    box.run("--hang-timeout", 2, "train.py")


@pytest.mark.slow
def test_a_timeout_that_is_only_printed_ends_nothing_and_explains_no_later_crash(box):
    box.script("""
        import os, sys, time
        from paceline.train import metric
        print("last week: Watchdog caught collective operation timeout", file=sys.stderr)
        print("CUDA error: uncorrectable ECC error encountered", file=sys.stderr)
        for _ in range(50):
            metric(loss=1)
            time.sleep(0.1)
        os.abort()
    """)
    box.run("train.py", code=134)
    assert box.json("why")["message"] == "SIGABRT"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        (
            3,
            {
                "metric_on_rank0": ("hang", 0, "Rank 0 calls all_gather", "in score"),
                "eval_through_ddp": ("hang", 0, "Rank 0 calls broadcast", "Ranks 1-2 call barrier"),
                "early_stop_one_rank": ("hang", 2, "`epoch`: 3 on rank 2; 4 on ranks 0-1"),
                "moe_unused_expert": ("hang", 1, "Ranks 0, 2 call all_gather"),
                "generate_uneven_length": ("hang", 1, "Rank 1 calls all_reduce"),
                "checkpoint_on_rank0": ("hang", 0, "dcp.save("),
                "prompt_on_rank0": ("hang", 0, "in start_tracker", "input("),
                "thread_blocks_exit": ("exception", 2, "ValueError: bad sample"),
            },
        ),
        (
            2,
            {
                "stale_build_lock": ("hang", None, "all ranks are in", "baton.wait()"),
                "collective_in_thread": ("hang", [0, 1], "Rank 0 calls all_gather"),
                "world_size_too_big": ("hang", None, "it waits for 4 ranks, and the job has 2"),
            },
        ),
    ],
)
def test_hangs_that_people_have_reported(box, ranks, expected):
    play(box, ranks, {f"reported/{name}.py": x for name, x in expected.items()}, *HANG_TIMEOUT)


@pytest.mark.slow
def test_ranks_that_each_make_only_their_own_group(box):
    expected = ("hang", [0, 1, 2, 3], "different members", "Ranks 2-3 give it ranks 2-3")
    play(box, 4, {"reported/new_group_own_members.py": expected}, *HANG_TIMEOUT)
