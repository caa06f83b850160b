"""An upload that follows the script's end is not cut short, and an idle process holds no job."""

import pytest

from support.sandbox import is_alive

# It takes 4 s, which is longer than a process gets that does nothing.
UPLOAD = """
import os, socket, time
def upload():
    ours, theirs = socket.socketpair()
    with open("model", "wb") as file:
        file.truncate(1 << 30)
    with open("model", "rb") as file:
        for _ in range(400):
            ours.sendall(file.read(1 << 16))
            theirs.recv(1 << 16, socket.MSG_WAITALL)
            time.sleep(0.01)
    open("uploaded", "w").close()
"""


@pytest.mark.slow
@pytest.mark.parametrize("own_session", [False, True])
def test_a_successful_job_waits_for_an_upload_that_outlasts_the_grace(box, own_session):
    box.write("upload.py", UPLOAD + "upload()")
    box.script(f"""
        import subprocess, sys
        subprocess.Popen([sys.executable, "upload.py"], start_new_session={own_session})
    """)
    result = box.run("--grace", 3, "train.py")
    assert (box.work / "uploaded").exists() and "waiting for process" in result.err


@pytest.mark.parametrize("end", ["go", "stop"])
def test_a_quiet_child_is_waited_for_until_it_ends_or_the_job_is_stopped(box, end):
    box.script("""
        import subprocess, sys
        child = "import helpers; helpers.until('go'); helpers.mark('uploaded')"
        subprocess.Popen([sys.executable, "-c", child])
    """)
    launcher = box.start("--grace", "1h", "train.py")
    launcher.wait_for("which the script left running")
    box.mark("go") if end == "go" else launcher.process.terminate()
    launcher.finish(0 if end == "go" else 143)
    assert (box.work / "uploaded").exists() == (end == "go")


def test_an_idle_child_is_ended_after_the_grace_and_named(box):
    box.script("import subprocess; print(subprocess.Popen(['sleep', '999']).pid)")
    result = box.run("--grace", 0.5, "train.py")
    (pid,) = result.lines()
    assert f"ending process {pid} (sleep)" in result.err and not is_alive(int(pid))


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [0, 1])
def test_the_exit_handlers_of_the_last_failure_are_waited_for(box, restarts):
    box.script("""
        import atexit, helpers
        atexit.register(lambda: (helpers.until("go"), print("flushed", helpers.attempt)))
        raise ValueError
    """)
    launcher = box.start("--max-restarts", restarts, "--grace", "1h", "train.py")
    launcher.wait_for(
        "waiting for rank 0 to finish its threads and exit handlers, after ValueError"
    )
    box.mark("go")
    assert launcher.finish(1).lines() == [f"flushed {restarts}"]


@pytest.mark.slow
def test_a_restart_waits_for_an_exit_handler_that_uploads(box):
    box.script(
        UPLOAD + "import atexit, helpers\nif not helpers.attempt:\n atexit.register(upload); 1/0"
    )
    box.run("--max-restarts", 1, "train.py")
    assert (box.work / "uploaded").exists()
