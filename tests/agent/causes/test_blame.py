"""One cause is named, and it is the right one."""

import pytest

from paceline.agent.decisions import blame
from paceline.agent.system.oom import OomCounter

GLOO = """
    import atexit, ctypes, os, signal, sys, time
    import torch
    import torch.distributed as dist

    def fault():
        {fault}

    dist.init_process_group("gloo")
    try:
        for step in range(10**9):
            dist.all_reduce(torch.ones(1))
            if step == 3 and dist.get_rank() == 1:
                fault()
    finally:
        {teardown}
"""

# Rank 1 says nothing until a peer has reported its lost connection and is exiting.
SLOW_TEARDOWN = """dist.destroy_process_group()
        atexit.register(lambda: open("peer-failed", "w"))
        while os.environ["RANK"] == "1" and not os.path.exists("peer-failed"): time.sleep(0.01)"""

RAISE = "raise ValueError('bad batch')"
EXCEPTION = ("exception", "ValueError: bad batch", 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "teardown", "expected"),
    [
        pytest.param(RAISE, "pass", EXCEPTION, id="raises"),
        pytest.param(RAISE, SLOW_TEARDOWN, EXCEPTION, id="tears-down-first"),
        pytest.param(f"atexit.register(time.sleep, 999); {RAISE}", "pass", EXCEPTION, id="hangs"),
        pytest.param("ctypes.string_at(0)", "pass", ("signal", "SIGSEGV", 139), id="segfaults"),
        pytest.param("os.kill(os.getpid(), 9)", "pass", ("signal", "SIGKILL", 137), id="killed"),
        pytest.param("sys.exit(0)", "pass", ("early-exit", "exited with 0", 1), id="exits-0"),
        pytest.param("os._exit(0)", "pass", ("early-exit", "exited with 0", 1), id="vanishes"),
    ],
)
def test_the_culprit_among_real_collectives(box, fault, teardown, expected):
    box.script(GLOO.format(fault=fault, teardown=teardown))
    kind, message, code = expected
    result = box.run("--procs", 3, "--grace", 5, "train.py", code=code)
    why = box.json("why")
    assert (why["kind"], why["rank"], why["node"], why["attempt"]) == (kind, 1, 0, 0)
    assert why["message"].startswith(message)
    assert result.err.count("failed: rank 1") == 1
    assert "gloo/transport" not in result.err, "the peers' errors belong in the folded line"
    assert result.err.count("\n") < 18
    if kind == "exception" or message == "SIGSEGV":
        assert 'train.py", line 6' in why["traceback"] and "paceline" not in why["traceback"]
    if teardown != "pass":
        assert "lost the connection" in result.err
        assert "gloo/transport" in box.paceline("logs").out, "but they are stored"


@pytest.mark.slow
def test_a_rank_that_exits_0_before_the_others_have_met(box):
    box.script("""
        import os, sys
        import torch.distributed as dist
        if os.environ["RANK"] == "1":
            sys.exit(0)
        dist.init_process_group("gloo")
        dist.barrier()
    """)
    box.run("--procs", 2, "train.py", code=1)
    why = box.json("why")
    assert (why["kind"], why["rank"]) == ("early-exit", 1)


def test_ranks_may_finish_at_different_times(box):
    box.script("""
        import helpers, os, time
        if helpers.rank == 1:
            helpers.mark("pid")
        else:
            helpers.until("pid")
            while os.path.exists("/proc/" + open("pid").read()):
                time.sleep(0.01)
    """)
    box.run("--procs", 2, "train.py")
    assert box.json("why") is None


@pytest.mark.parametrize("way", ["sys.exit(7)", "os._exit(7)"])
def test_the_run_exits_with_the_culprits_code(box, way):
    box.script(f"import helpers, os, sys\n{way} if helpers.rank == 1 else helpers.forever()")
    result = box.run("--procs", 2, "train.py", code=7)
    assert "rank 1 exited with 7" in result.err and "rank 0 had to be stopped" in result.err
    assert (box.json("why")["kind"], box.json("status")["exit_code"]) == ("exit", 7)


def test_an_exception_needs_no_decorator(box):
    box.script("def step():\n    raise ValueError('x')\nstep()")
    for text in (box.run("train.py", code=1).err, box.paceline("why").out):
        assert "rank 0 raised ValueError: x" in text
        assert text.count("Traceback") == 1 and 'train.py", line 2, in step' in text


@pytest.mark.parametrize(
    ("source", "message", "code"),
    [
        ("def broken(:", "SyntaxError", 1),
        ("import no_such_module", "ModuleNotFoundError: No module named 'no_such_module'", 1),
        ("raise SystemExit('no data')", "no data", 1),
        ("raise KeyboardInterrupt", "KeyboardInterrupt", 130),
        ("def f(): f()\nf()", "RecursionError", 1),
        ("raise ValueError('x' * 10**7)", "ValueError: xxx", 1),
        ("class E(Exception): __str__ = None\nraise E", "E: <str() failed>", 1),
        ("import sys; sys.stderr.close(); 1/0", "ZeroDivisionError", 1),
        ("import atexit, os; atexit.register(os._exit, 5)", "exited with 5", 5),
        ("import os; os.closerange(6, 999); os._exit(4)", "exited with 4", 4),
    ],
)
def test_odd_endings(box, source, message, code):
    box.script(source)
    assert len(box.run("train.py", code=code).err) < 40_000
    assert box.json("why")["message"].startswith(message)


def test_a_childs_failure_is_not_the_workers(box):
    box.script("""
        import os
        if not os.fork():
            raise ValueError("in a child")
        os.wait()
    """)
    assert "ValueError: in a child" in box.run("train.py").err


def test_the_scripts_own_excepthook_and_exit_handlers_run(box):
    box.script("""
        import atexit, sys
        sys.excepthook = lambda kind, *_: print("hook", kind.__name__)
        atexit.register(print, "handler")
        unflushed = open("result", "w")
        unflushed.write("kept")
        raise KeyError
    """)
    assert box.run("train.py", code=1).lines() == ["hook KeyError", "handler"]
    assert (box.work / "result").read_text() == "kept"


def test_an_exceptions_text_cannot_steer_the_terminal(box):
    box.script(r"raise ValueError('\x1b[2J\x07' + chr(0xdcff))")
    result = box.run("--name", "a\x1b[2J\nb", "train.py", code=1)
    shown = result.err + "".join(box.paceline(c).out for c in ("why", "status", "ls"))
    assert "\x1b" not in shown and r"ValueError: \x1b[2J\x07\udcff" in shown
    assert box.json("why")["message"] == "ValueError: \x1b[2J\x07\udcff"


def test_each_failure_is_kept_and_the_budget_holds(box):
    box.script("import helpers; raise ValueError(helpers.attempt)")
    result = box.run("--max-restarts", 2, "--restart-delay", 0, "train.py", code=1)
    assert "restart 1 of 2" in result.err and "no restart is left" in result.err
    assert box.json("status")["attempts"] == 3
    assert box.json("why")["message"] == "ValueError: 2"
    assert all(f"ValueError: {n}" in box.paceline("why").out for n in range(3))


@pytest.mark.parametrize(
    ("text", "consequence"),
    [
        ("RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [::1]:1", True),
        ("DistBackendError: NCCL error: remote process exited or there was a network error", True),
        ("DistNetworkError: failed to recv, got 0 bytes", True),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", False),
        ("KeyError: 'nccl_timeout'", False),
        ("TypeError: init_gloo() got an unexpected keyword argument 'timeout'", False),
        ("DistBackendError: NCCL error: Duplicate GPU detected", False),
        ("DistNetworkError: The server socket has failed to listen: address already in use", False),
    ],
)
def test_only_a_collective_librarys_lost_peer_is_a_consequence(text, consequence):
    assert blame.lost_a_peer(text) == consequence


@pytest.mark.parametrize(
    ("membership", "counter"),
    [
        ("0::/job", "sys/fs/cgroup/job/memory.events"),
        ("4:memory:/job\n0::/", "sys/fs/cgroup/memory/job/memory.oom_control"),
        ("0::/", "proc/vmstat"),
    ],
)
def test_out_of_memory_needs_the_kernels_word(box, membership, counter):
    box.write("proc/self/cgroup", membership)
    box.write("proc/vmstat", "oom_kill 5\n")
    box.write(counter, "oom 9\noom_kill_disable 0\noom_kill 2\n")
    kills = OomCounter(str(box.work))
    if counter != "proc/vmstat":
        box.write("proc/vmstat", "oom_kill 6\n")  # another job's
    assert not kills.rose()
    box.write(counter, "oom_kill 3\n")
    assert kills.rose()
    kills.reset()
    assert not kills.rose()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["raise ValueError", "raise SystemExit(1)"])
def test_a_culprit_that_is_killed_in_a_slow_exit_has_its_files_flushed(box, ending):
    box.script(f"""
        import atexit, helpers
        atexit.register(helpers.forever)
        log = open("log", "w")
        log.write("last words")
        {ending}
    """)
    box.run("--grace", 1, "train.py", code=1)
    assert (box.work / "log").read_text() == "last words"
