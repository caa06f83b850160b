"""A save that is under way ends whole, and nothing else holds up a restart."""

import sys

import psutil
import pytest

from support.sandbox import wait_for

# It writes until the test has seen the launcher wait for it.
WRITE = """
    import os, time
    def write(path):
        with open(path, "wb", 0) as file:
            open("began", "w").close()
            while not os.path.exists("go"):
                file.write(b".")
                time.sleep(0.02)
            file.write(b"end")
"""
WAITING = "waiting for rank 0 to finish its save"


def save_then_sleep(box, save="write('last.pt')", peer="pass"):
    box.script(f"""{WRITE}
    import helpers
    if helpers.attempt:
        raise SystemExit
    if helpers.rank == 0:
        {save}
    else:
        helpers.until("began")
        {peer}
    helpers.forever()
    """)


def finish_the_save(box, launcher, code):
    launcher.wait_for(WAITING)
    box.mark("go")
    launcher.finish(code)
    assert (box.work / "last.pt").read_bytes().endswith(b"end")


@pytest.mark.parametrize("python", [(), ("--no-python", sys.executable)])
def test_when_a_peer_fails(box, python):
    save_then_sleep(box, peer="raise ValueError('bad batch')")
    finish_the_save(box, box.start("--procs", 2, "--max-restarts", 1, *python, "train.py"), 0)
    assert box.json("why")["rank"] == 1


def test_on_scale(box):
    save_then_sleep(box)
    launcher = box.start("--nodes", "1:2", "train.py")
    wait_for((box.work / "began").exists)
    box.paceline("scale", launcher.run_id, 1)
    finish_the_save(box, launcher, 0)


def test_on_a_stop_between_the_files_of_a_checkpoint(box):
    box.script("""
        import helpers
        def save_checkpoint():
            helpers.mark("first")
            helpers.until("go")
            open("last.pt", "w").write("end")
        save_checkpoint()
        helpers.forever()
    """)
    launcher = box.start("train.py")
    box.marked("first")
    launcher.process.terminate()
    finish_the_save(box, launcher, 143)


def test_in_a_thread_of_the_rank_that_failed(box):
    box.script(f"""{WRITE}
    import helpers, threading
    def save():
        write("last.pt")
    threading.Thread(target=save).start()
    helpers.until("began")
    raise ValueError("bad batch")
    """)
    finish_the_save(box, box.start("train.py"), 1)


@pytest.mark.slow
def test_torch_save_to_a_slow_disk(box):
    box.script("""
        import helpers, torch
        class Slow:
            def __init__(self, file):
                self.file, self.flush = file, file.flush
            def write(self, data):
                helpers.mark("began")
                helpers.until("go")
                return self.file.write(data)
        if helpers.attempt:
            print(torch.load("last.pt").sum().item())
        elif helpers.rank == 0:
            with open("last.pt", "wb") as file:
                torch.save(torch.ones(1000), Slow(file))
            helpers.forever()
        else:
            helpers.until("began")
            raise ValueError("bad batch")
    """)
    launcher = box.start("--procs", 2, "--max-restarts", 1, "train.py")
    launcher.wait_for(WAITING)
    box.mark("go")
    assert launcher.finish().lines() == ["1000.0"]


def test_a_save_that_stalls_for_the_grace_is_said_to_be_cut(box):
    box.script("""
        import helpers
        def save():
            helpers.mark("began")
            helpers.forever()
        if helpers.rank == 0:
            save()
        helpers.until("began")
        raise ValueError("bad batch")
    """)
    result = box.run("--procs", 2, "--grace", 1, "train.py", code=1)
    assert "rank 0 was cut off: it was in the middle of a save" in result.err


@pytest.mark.slow
@pytest.mark.parametrize("in_a_handler", [False, True])
def test_a_save_that_advances_outlasts_the_grace_and_its_peer_waits(box, in_a_handler):
    box.script(f"""{WRITE}
    import helpers, signal, sys
    def end(*_):
        if helpers.rank == 0 and {in_a_handler}:
            write("last.pt")
        helpers.mark(f"ended{{helpers.rank}}")
        helpers.until("ended0")
        print("met")
        sys.exit()
    signal.signal(signal.SIGTERM, end)
    helpers.mark(f"ready{{helpers.rank}}")
    if helpers.rank == 0 and not {in_a_handler}:
        write("last.pt")
    helpers.forever()
    """)
    launcher = box.start("--procs", 2, "--grace", 2, "train.py")
    box.marked("ready0"), box.marked("ready1")
    wait_for(lambda: in_a_handler or (box.work / "began").exists())
    launcher.process.terminate()
    launcher.wait_for("waiting for rank 1 to finish")  # which is said only after the grace
    events = list(box.home.glob("runs/*/*.events"))
    wait_for(lambda: any(b'"saving"' in path.read_bytes() for path in events))  # for a remote stop
    box.mark("go")
    result = launcher.finish(143)
    assert (box.work / "last.pt").read_bytes().endswith(b"end")
    assert result.lines(0) == result.lines(1) == ["met"] and "cut off" not in result.err


@pytest.mark.slow
def test_a_save_below_a_shell_wrapper_outlasts_the_grace(box):
    box.script(f"""{WRITE}
    import helpers, signal, sys, threading
    def end(*_):
        threading.Timer(4, helpers.mark, ["go"]).start()
        write("last.pt")
        sys.exit()
    signal.signal(signal.SIGTERM, end)
    helpers.mark("ready")
    helpers.forever()
    """)
    launcher = box.start("--grace", 2, "--no-python", "sh", "-c", f"{sys.executable} train.py; :")
    box.marked("ready")
    launcher.process.terminate()
    launcher.finish(143)
    assert (box.work / "last.pt").read_bytes().endswith(b"end")


def test_a_preempted_node_keeps_to_the_grace(box):
    save_then_sleep(box, save="helpers.mark('worker'); write('last.pt')")
    launcher = box.start("--grace", 1, "train.py")
    wait_for((box.work / "began").exists)
    psutil.Process(box.marked("worker")).parent().terminate()
    assert "rank 0 was cut off: it was in the middle of a save" in launcher.finish(143).err


@pytest.mark.slow
def test_a_script_that_trains_on_and_saves_cannot_put_off_a_stop(box):
    box.script("""
        import helpers, signal, time, torch
        signal.signal(signal.SIGTERM, lambda *_: None)
        optimizer = torch.optim.SGD([torch.ones(1)])
        for step in range(10**9):
            optimizer.step()
            helpers.mark("began")
            with open(f"{step}.pt", "wb", 0) as file:
                file.write(b"state")
                time.sleep(0.1)
    """)
    launcher = box.start("--grace", 2, "train.py")
    box.marked("began")
    launcher.process.terminate()
    assert "rank 0 was cut off" in launcher.finish(143).err


@pytest.mark.parametrize(("name", "mode"), [("train.log", "wb"), ("history", "ab")])
def test_a_log_is_not_waited_for(box, name, mode):
    save_then_sleep(box, save=f"write({name!r})", peer="raise ValueError('bad batch')")
    box.script((box.work / "train.py").read_text().replace('"wb"', repr(mode)))
    result = box.run("--procs", 2, "--max-restarts", 1, "--grace", "1h", "train.py")
    assert WAITING not in result.err


@pytest.mark.slow
def test_a_file_that_stays_open_while_the_script_makes_progress_is_not_waited_for(box):
    box.script("""
        import time
        with open("history", "wb", 0) as file:
            while True:
                file.write(b".")
                print("step")
                time.sleep(0.05)
    """)
    result = box.run("--hang-timeout", 4, "--time", 4, "--grace", "1h", "train.py", code=143)
    assert WAITING not in result.err
