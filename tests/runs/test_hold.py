"""`--hold`, and `paceline restart` of a run that is held or live."""

import re

import pytest

from support import resuming
from support.sandbox import wait_for

HOLD = ("--hold", "1h", "--max-restarts", 0)


def test_a_hold_says_why_and_for_how_long_and_ends_with_the_first_cause(box):
    box.script("raise KeyError('lr')")
    launcher = box.start(*HOLD, "train.py")
    launcher.wait_for("held for 1h")
    said = box.paceline("status").out
    assert re.search(r"held +59m.* left for `paceline restart`, since .*KeyError: 'lr'", said)
    assert box.json("ls")[0]["state"] == "held" and box.json("why")["kind"] == "exception"
    box.paceline("stop", launcher.run_id)
    launcher.finish(1)
    assert box.json("status")["state"] == "failed"

    box.script("raise SystemExit(7)")
    assert "held for" in box.run("--hold", "0.2", "--max-restarts", 0, "train.py", code=7).err
    assert box.json("why")["kind"] == "exit" and box.json("status")["held_until"] is None
    assert box.json("report")["seconds"]["held"] > 0.1


def test_a_job_that_succeeds_or_is_stopped_is_not_held(box):
    box.script("import helpers\nhelpers.mark('up')\nhelpers.until('done')")
    launcher = box.start(*HOLD, "train.py")
    box.marked("up")
    box.paceline("stop", launcher.run_id)
    assert "held" not in launcher.finish(143).err
    box.mark("done")
    assert "held" not in box.run(*HOLD, "train.py").err


def test_an_edit_to_the_imports_and_to_a_preloaded_library_takes_effect_warm(box):
    box.install("first", "NAME = 'first'")
    box.install("second", "NAME = 'second'")
    box.script("import first\nraise SystemExit(first.NAME)")
    launcher = box.start(*HOLD, "train.py")
    launcher.wait_for("held for")
    box.script("import second, sys\nprint(second.NAME, 'first' in sys.modules)\nsys.exit(1)")
    box.paceline("restart")
    launcher.wait_for("held for", 2)
    box.install("second", "NAME = 'SECOND'")
    box.script("import second\nprint(second.NAME)")
    box.paceline("restart")
    assert launcher.finish().lines()[-2:] == ["second False", "SECOND"]
    assert box.json("status")["warm"]


def test_a_setup_that_failed_is_tried_again(box):
    box.script("print('trained')")
    launcher = box.start(*HOLD, "--setup", "test -e mended", "train.py")
    launcher.wait_for("held for")
    assert "could not restart" in box.paceline("restart", code=1).err
    box.mark("mended")
    box.paceline("restart")
    assert launcher.finish().lines() == ["trained"]


def test_a_live_run_may_save_first_and_spends_no_restart(box):
    box.script("""
        import helpers, signal, sys
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
        helpers.mark("up")
        helpers.forever()
    """)
    key = {"KEY": "generated-value"}
    launcher = box.start("--max-restarts", 0, "--secret", "KEY", "train.py", env=key)
    box.marked("up")
    box.script("import sys\nprint(sys.argv[1][::-1])")
    box.paceline("restart", "--", key["KEY"], env=key)
    assert launcher.finish().lines() == ["saved", key["KEY"][::-1]]
    status = box.json("status")
    assert (status["attempts"], status["restarts"], box.json("why")) == (2, 0, None)
    assert not [p for p in box.home.rglob("*") if p.is_file() and b"generated-" in p.read_bytes()]


@pytest.mark.slow
def test_with_resume_the_mended_script_goes_on_from_its_step(box):
    variables = resuming.settings("found", "raise:1:7")
    launcher = box.start(*HOLD, "--procs", 2, "--resume", resuming.TRAINER, env=variables)
    launcher.wait_for("held for")
    box.paceline("restart")
    (step,) = resuming.resumed_steps(launcher.finish())
    assert 0 < step <= 7


@pytest.mark.slow
def test_a_hold_outlives_the_coordinator(box):
    box.script("raise SystemExit(3)")
    options = ("--nodes", "2:3", *HOLD, "train.py")
    nodes = [box.node("--node-rank", rank, *options) for rank in range(3)]
    for node in nodes:
        node.wait_for("held for")
    nodes[0].signal_all(9)
    wait_for(lambda: any("takes over" in node.so_far().err for node in nodes[1:]))
    assert box.json("status", nodes[2].run_id)["state"] == "held"
    assert "one node of a job" in box.paceline("restart", nodes[2].run_id, "--", "x", code=2).err
    box.script("import os\nprint('mended', os.environ['WORLD_SIZE'])")
    box.paceline("restart", nodes[2].run_id)
    assert all("mended 2" in node.finish().out for node in nodes[1:])


@pytest.mark.parametrize(("broken", "text"), [("train.py", "return 1"), ("lib/model.py", "def (")])
def test_an_edit_with_a_syntax_error_is_not_called_a_restart(box, broken, text):
    box.write("lib/model.py", "")
    box.script("import helpers, model\nhelpers.mark('up')\nhelpers.forever()")
    launcher = box.start(*HOLD, "--env", "PYTHONPATH=lib", "train.py")
    box.marked("up")
    box.write(broken, text)
    done = box.paceline("restart", code=1)
    assert "restarted" not in done.out and "SyntaxError" in done.err
    box.write(broken, "import helpers\nhelpers.forever()")
    assert "restarted" in box.paceline("restart").out
    box.paceline("stop", launcher.run_id)
    launcher.process.wait()
