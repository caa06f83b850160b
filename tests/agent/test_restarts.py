"""When a job restarts, how soon, and on which nodes."""

import signal

import pytest

ECC = "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')"
ON_A_BAD_NODE = """
    import helpers, os
    print("up", helpers.attempt, os.environ["WORLD_SIZE"])
    if os.environ["CUDA_VISIBLE_DEVICES"] in {bad!r}:
        {fault}
    if os.environ["WORLD_SIZE"] == "3":
        helpers.forever()
"""
THREE = ("--nodes", "2:3", "--procs", 1, "--env", "CUDA_VISIBLE_DEVICES=0,1,2")
MEMBER = """
    import helpers, os
    print("up", helpers.attempt, os.environ["WORLD_SIZE"])
    helpers.mark(f"a{helpers.attempt}r{helpers.rank}")
    helpers.until("done")
"""


def test_a_typo_fails_within_a_screen(box):
    box.script("print({'lr': 0.1}['learning_rate'])")
    result = box.run(
        "--procs", 2, "--max-restarts", "auto", "--restart-delay", 0, "train.py", code=1
    )
    assert box.json("status")["attempts"] == 6 and result.err.count("\n") < 24
    assert result.err.count("Traceback") == box.paceline("why").out.count("Traceback") == 1
    assert "6 attempts in a row have made no new progress" in result.err


@pytest.mark.slow
def test_an_outage_is_waited_for(box):
    box.script("import os\nif not os.path.exists('up'): raise OSError(116, 'Stale file handle')")
    launcher = box.start("--max-restarts", "auto", "train.py")
    launcher.wait_for("waiting 4s, since 3 attempts in a row have got no further")
    box.mark("up")
    launcher.finish()


def test_a_stop_ends_the_wait(box):
    box.script("1/0")
    launcher = box.start("--max-restarts", 1, "--restart-delay", "1h", "train.py")
    launcher.wait_for("waiting 3600s")
    assert "the next attempt" in box.paceline("status").out
    box.paceline("stop", launcher.run_id)
    launcher.finish(143)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sign",
    [
        "step = n; raise ValueError",
        "print('Step', n); os._exit(3)",
        "metric(loss=1 / n); raise ValueError",
        "step = n; metric(); os.kill(os.getpid(), 9)",
    ],
)
def test_fifty_crashes_with_progress_between_them(box, sign):
    box.script(f"""
        import os
        from paceline.train import metric
        def train(n):
            {sign}
        with open("checkpoint", "a") as file:
            file.write(".")
        if os.path.getsize("checkpoint") <= 50:
            train(os.path.getsize("checkpoint"))
    """)
    assert "waiting" not in box.run("--max-restarts", "auto", "train.py").err
    assert box.json("status")["restarts"] == 50


def test_the_same_steps_again_are_no_progress(box):
    box.script("""
        import random
        from paceline.train import metric
        for step in range(10):
            metric(loss=random.random())
        raise ValueError
    """)
    box.run("--max-restarts", "auto", "--restart-delay", 0, "train.py", code=1)
    assert box.json("status")["attempts"] == 7


@pytest.mark.parametrize("bad", ["0", "2"])
def test_a_node_with_a_hardware_fault_is_dropped_at_no_cost(box, bad):
    box.script(ON_A_BAD_NODE.format(bad=bad, fault=ECC))
    err = box.run(*THREE, "train.py").err
    assert f"on GPU {bad} of local-{bad}" in err and f"local-{bad} is dropped" in err
    status = box.json("status")
    assert (status["restarts"], status["nodes"]) == (0, 2)
    assert [failure["kind"] for failure in box.json("report")["failures"]] == ["hardware"]


def test_a_fault_of_every_node_drops_none(box):
    meet = "helpers.mark(f'up{helpers.rank}'); helpers.until('up0', 'up1', 'up2'); "
    box.script(ON_A_BAD_NODE.format(bad="012", fault=meet + ECC))
    assert "dropped" not in box.run(*THREE, "train.py", code=1).err


def test_a_node_that_fails_again_and_again_is_dropped(box):
    box.script(ON_A_BAD_NODE.format(bad="1", fault="open('/no/such/mount')"))
    err = box.run(*THREE, "--max-restarts", 2, "--restart-delay", 0, "train.py").err
    assert "local-1 is dropped from the job, since it has failed in the same way 3 times" in err


def test_a_node_whose_import_fails_stays_out(box):
    box.script(ON_A_BAD_NODE.format(bad="1", fault="import not_installed"))
    assert "an import fails on it alone" in box.run(*THREE, "train.py").err


@pytest.mark.parametrize("option", ["--setup", "--health-check"])
@pytest.mark.parametrize("bad", ["0", "1"])
def test_a_node_that_fails_its_command_stays_out(box, option, bad):
    box.script("import os; print('up', os.environ['WORLD_SIZE'])")
    result = box.run(*THREE, option, f"[ $CUDA_VISIBLE_DEVICES != {bad} ]", "train.py")
    assert f"local-{bad} is dropped from the job, since {option} exited with 1" in result.err
    assert result.lines() == ["up 2"]


@pytest.mark.parametrize("nodes", ["1", "2", "1:2"])
def test_a_job_with_no_healthy_node_fails_with_the_checks_words(box, nodes):
    box.script("")
    box.run("--nodes", nodes, "--health-check", "echo Xid 79 >&2; exit 4", "train.py", code=4)
    why = box.json("why")
    assert "--health-check exited with 4" in why["message"] and "Xid 79" in why["traceback"]


def test_the_blamed_node_alone_is_checked_again(box):
    box.script(ON_A_BAD_NODE.format(bad="1", fault="helpers.mark('sick-1'); os.abort()"))
    check = "echo $CUDA_VISIBLE_DEVICES >> checks; [ ! -e sick-$CUDA_VISIBLE_DEVICES ]"
    box.run(*THREE, "--health-check", check, "train.py")
    assert sorted((box.work / "checks").read_text().split()) == ["0", "1", "1", "2"]
    assert box.json("status")["restarts"] == 0 and box.json("why")["message"] == "SIGABRT"


@pytest.mark.slow
def test_a_bad_replacement_is_refused_and_the_job_waits_for_a_better_one(box):
    box.script(MEMBER)

    def node(rank, *options):
        return box.node("--nodes", 2, "--node-rank", rank, *options, "train.py")

    first, second = node(0), node(1)
    box.marked("a0r1")
    second.process.send_signal(signal.SIGTERM)
    second.finish(143)
    assert "--setup exited with 3" in node(1, "--setup", "exit 3").finish(1).err
    third = node(1)
    box.marked("a1r1")
    box.mark("done")
    first.finish(), third.finish()


@pytest.mark.slow
def test_a_healthy_spare_takes_a_dropped_nodes_place(box):
    box.script(MEMBER + f"    if os.getenv('BAD'): {ECC}\n")
    options = ("--nodes", 2, "--health-check", "[ -z $SICK ]", "train.py")
    first = box.node(*options)
    first.wait_for("waiting: 1 of 2")
    bad = box.node(*options, env={"BAD": "1"})
    box.marked("a0r1")
    assert "--health-check exited with 1" in box.node(*options, env={"SICK": "1"}).finish(1).err
    spare = box.node(*options)
    spare.wait_for("is ready to take a node's place")
    box.mark("done")
    assert "this node was dropped" in bad.finish(1).err
    assert first.finish().lines()[-1] == spare.finish().lines(1)[-1] == "up 1 2"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (("--start-timeout", 1), "--setup did not end within --start-timeout (1s)"),
        (("--nodes", 2, "--join-timeout", 3), "--setup did not end within --join-timeout (3s)"),
    ],
)
def test_a_setup_that_hangs(box, options, said):
    box.script("")
    assert said in box.run(*options, "--setup", "sleep 600", "train.py", code=1).err


@pytest.mark.slow
def test_a_start_that_hangs_is_explained(box):
    box.script("import helpers\ndef download():\n    helpers.forever()\ndownload()")
    box.run("--start-timeout", 3, "train.py", code=1)
    why = box.json("why")
    assert why["kind"] == "hang" and "--start-timeout" in why["message"]
    assert "in download" in why["traceback"]


@pytest.mark.slow
def test_a_learned_hang_timeout_spares_a_rank_at_work_and_ends_an_idle_one(box):
    script = """
        import helpers, os, time
        from paceline.train import metric
        metric(loss=1)
        while not os.path.exists("done"):
            {}
            time.sleep(0.05)
    """
    box.write("works.py", script.format("sum(range(10**6))"))
    box.write("idles.py", script.format("pass"))
    at_work = box.start("--hang-timeout", "auto", "works.py")
    at_work.wait_for("attempt 0")
    assert "no progress for 6" in box.run("--hang-timeout", "auto", "idles.py", code=1).err
    box.mark("done")
    at_work.finish()
