"""A lock file ends with the worker that held it, and no other file does."""

import os
import signal

import pytest

from support.sandbox import wait_for

TAKE = "os.open('build.lock', os.O_CREAT | os.O_EXCL)"


@pytest.mark.slow
def test_torchs_lock_on_a_build_does_not_block_the_next_attempt(box):
    box.script("""
        import helpers
        from torch.utils.file_baton import FileBaton

        baton = FileBaton("lock")
        if helpers.rank == 1 and not helpers.attempt:
            helpers.until("compiling")
            raise RuntimeError("a passing fault")
        if baton.try_acquire():
            try:
                if not helpers.attempt:
                    helpers.mark("compiling")
                    helpers.forever()
            finally:
                baton.release()
        else:
            baton.wait()
        print("trained")
    """)
    result = box.run("--procs", 2, "--max-restarts", 1, "train.py", timeout=120)
    assert result.lines(0) == result.lines(1) == ["trained"] and box.json("status")["warm"]
    assert f"removed the lock file {box.work}/lock, which rank 0 held" in result.err


@pytest.mark.parametrize(
    "take",
    [
        TAKE,
        "held = filelock.SoftFileLock('build.lock').acquire(timeout=0)",
    ],
)
@pytest.mark.parametrize("holder", ["hold()", "child('fork')", "child('spawn')"])
def test_the_lock_of_a_worker_that_was_killed_is_free_again(box, take, holder):
    box.script(f"""
        import filelock, helpers, multiprocessing, os, pathlib
        def hold():
            {take}
            helpers.mark(f"held{{helpers.attempt}}")
            if not helpers.attempt:
                helpers.forever()
        def child(way):
            multiprocessing.get_context(way).Process(target=hold).start()
        if __name__ == "__main__":
            helpers.mark("worker")
            {holder}
    """)
    launcher = box.start("--max-restarts", 1, "train.py")
    box.marked("held0")
    os.kill(box.marked("worker"), signal.SIGKILL)
    launcher.finish()
    assert (box.work / "held1").exists()


@pytest.mark.parametrize("start", [[], ["--cold"]])
def test_a_stop_frees_the_lock_and_leaves_no_note_behind(box, tmp_path, start):
    (temporary := tmp_path / "temporary").mkdir()
    box.script(f"import helpers, os; {TAKE}; helpers.mark('held'); helpers.forever()")
    launcher = box.start(*start, "train.py", env={"TMPDIR": str(temporary)})
    box.marked("held")
    assert list(temporary.glob("paceline-locks-*"))
    launcher.process.terminate()
    launcher.finish(143)
    assert not (box.work / "build.lock").exists() and not list(temporary.glob("paceline-locks-*"))


@pytest.mark.parametrize(
    ("source", "name", "code"),
    [
        (TAKE, "build.lock", 0),
        ("import pathlib; pathlib.Path('0.lock').touch(exist_ok=False)", "0.lock", 1),
        (f"os.fdopen({TAKE}).close(); {TAKE.replace('build', 'next')}", "build.lock", 1),
        ("os.open('lock_pick.json', os.O_CREAT | os.O_EXCL)", "lock_pick.json", 1),
        (f"os.write({TAKE.replace(')', ' | os.O_WRONLY)')}, bytes(999))", "build.lock", 1),
        ("os.open('block', os.O_CREAT | os.O_EXCL)", "block", 1),
        ("open('uv.lock', 'w').write('pins'); os.open('uv.lock', os.O_RDWR)", "uv.lock", 1),
        pytest.param(
            f"import torch; os.fdopen({TAKE}).close(); torch.optim.SGD([torch.ones(1)]).step()",
            "build.lock",
            1,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_file_that_is_no_abandoned_lock_stays(box, source, name, code):
    box.script(f"import os; {source}; print('made'); raise SystemExit({code})")
    assert box.run("train.py", code=code).lines() == ["made"]
    assert (box.work / name).exists()


def test_a_lock_that_another_job_has_taken_since_stays(box):
    """It is the same inode, as when a file system uses one again."""
    box.script(f"""
        import helpers, os
        {TAKE}
        os.link("build.lock", "inode")
        os.remove("build.lock")
        helpers.mark("released")
        helpers.until("build.lock")
        raise ValueError
    """)
    launcher = box.start("train.py")
    wait_for((box.work / "released").exists)
    (box.work / "inode").rename(box.work / "build.lock")
    launcher.finish(1)
    assert (box.work / "build.lock").exists()


def test_the_watched_functions_behave_as_the_real_ones(box):
    box.script("""
        import os, pickle, shutil
        class Holder:
            remove = os.remove
        os.close(pickle.loads(pickle.dumps(os.open))(path="file", flags=os.O_CREAT))
        Holder().remove("file")
        print(os.open in os.supports_dir_fd, shutil.rmtree.avoids_symlink_attacks)
    """)
    assert box.run("--cold", "train.py").lines() == ["True True"]
