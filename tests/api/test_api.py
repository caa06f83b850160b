"""The Python API and `paceline.call`."""

import os
import signal
import sys
import venv

import pytest

import paceline
from paceline.api.called import KEY_VARIABLE
from support.leaks import places_of


@pytest.fixture
def inside(box, monkeypatch):
    monkeypatch.chdir(box.work)
    for name in ("PACELINE_HOME", "SANDBOX", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, box.env[name])


def test_a_job_is_submitted_followed_and_removed(box, inside):
    box.script(
        "import helpers, sys; print(sys.argv[1:]); helpers.until('go'); sys.exit(helpers.rank)"
    )
    run = paceline.submit(paceline.Job("train.py 'a b'", procs=2, env={"N": 2}, name="mine"))
    with pytest.raises(TimeoutError):
        run.wait(0)
    line = next(run.logs(follow=True, rank=1))
    assert line.items() >= {"rank": 1, "stream": "stdout", "text": "['a b']", "attempt": 0}.items()
    box.mark("go")
    assert run.wait()["exit_code"] == 1 and paceline.Run("mine").why()["rank"] == 1
    run.remove()
    with pytest.raises(paceline.UsageError, match="no runs"):
        paceline.Run()
    with pytest.raises(paceline.UsageError, match="Did you mean 'nodes'"):
        paceline.Job("train.py", node=2)


@pytest.mark.slow
def test_call_returns_rank_0s_result_or_raises_the_cause(box, inside, capsys, monkeypatch):
    class Mine(Exception):
        pass

    def work(size, fail):
        import os

        rank, attempt = int(os.environ["RANK"]), int(os.environ["PACELINE_ATTEMPT"])
        print("at", attempt)
        if rank == 1 and attempt < fail:
            raise Mine(attempt, "bad batch")
        return attempt, bytes(size)

    venv.create(box.root / "bare")
    options = {"nodes": 2, "max_restarts": 1, "python": box.root / "bare/bin/python"}
    assert paceline.call(work, 1 << 20, 1, **options) == (1, bytes(1 << 20))
    assert "[1] at 1\n" in capsys.readouterr().out
    with pytest.raises(paceline.JobFailedError, match=r"rank 1 \(node 1\) raised Mine") as failed:
        paceline.call(work, 0, 2, **options)
    assert failed.value.cause["kind"] == "exception" and type(failed.value.__cause__) is Mine
    monkeypatch.setenv("HIDDEN", "bad batch")
    with pytest.raises(paceline.JobFailedError, match=r"\*\*\*") as failed:
        paceline.call(work, 0, 1, procs=2, secret="HIDDEN")
    assert failed.value.__cause__ is None
    with pytest.raises(paceline.JobFailedError, match="over 16 MiB"):
        paceline.call(work, 17 << 20, 0)
    with pytest.raises(paceline.UsageError, match="cannot be pickled"):
        paceline.call(work, (x for x in ()), 0)


@pytest.mark.slow
def test_call_from_an_interactive_session_and_an_interrupt(box):
    box.write("lab/maths.py", "def double(x): return 2 * x")
    cells = """
import paceline, torch, lab.maths
def train(start):
    torch.distributed.init_process_group("gloo")
    total = torch.tensor(lab.maths.double(start))
    torch.distributed.all_reduce(total)
    torch.distributed.destroy_process_group()
    return total

print("got", repr(paceline.call(train, 3, procs=2)), paceline.Run().status()["warm"])
"""
    assert "got tensor(12) True" in box.execute(sys.executable, "-i", input=cells.encode()).out
    sleeper = "lambda: print('up') or __import__('time').sleep(300)"
    caller = box.background(sys.executable, "-uc", f"import paceline; paceline.call({sleeper})")
    caller.wait_for("up")
    caller.process.send_signal(signal.SIGINT)
    caller.finish(None)
    assert box.json("status")["state"] == "stopped"


def test_sigterm_to_the_caller_gives_the_workers_their_grace(box):
    box.script("""
        import paceline, signal, sys

        def work():
            import helpers
            def save(*_):
                print("saving")
                helpers.until("go")
                helpers.mark("saved")
                sys.exit()
            signal.signal(signal.SIGTERM, save)
            print("up")
            helpers.forever()

        paceline.call(work, grace=120)
    """)
    caller = box.background(sys.executable, "train.py")
    caller.wait_for("up")
    caller.process.terminate()
    caller.wait_for("saving")
    box.mark("go")
    caller.finish(-signal.SIGTERM)
    assert (box.work / "saved").exists() and box.json("status")["state"] == "stopped"


@pytest.mark.cluster
@pytest.mark.parametrize("name", ["slurm", "sagemaker"])
def test_call_on_a_platform(box, request, name):
    on = request.getfixturevalue(name).on
    pairs = list(zip(on[::2], on[1::2], strict=True))
    options = {key[2:]: value for key, value in pairs if key != "-o"}
    options["option"] = [value for key, value in pairs if key == "-o"]
    box.write("lab.py", "import os\ndef size(x): return x, os.environ['WORLD_SIZE']")
    call = f"import lab, paceline; print(paceline.call(lab.size, b'\\xff', nodes=2, **{options}))"
    assert box.execute(sys.executable, "-c", call).out == "(b'\\xff', '2')\n"


@pytest.mark.parametrize("on", ["local", "sagemaker-local"])
def test_what_a_call_takes_returns_and_raises_is_stored_nowhere(box, inside, on):
    def work(word, fails):
        if fails:
            error = ValueError("bad batch")
            error.batch = word
            raise error
        return word

    word = "made-up-private-value"
    assert paceline.call(work, word, False, on=on) == word
    with pytest.raises(paceline.JobFailedError) as failed:
        paceline.call(work, word, True, on=on)
    assert failed.value.__cause__.batch == word
    for text in (word, os.environ[KEY_VARIABLE]):
        assert not list(places_of(text, box.root))
