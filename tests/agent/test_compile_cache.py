"""Compiled code outlasts a job, in a private folder that cannot grow unnoticed."""

import os
import shutil
from pathlib import Path

import pytest

from paceline.agent import compile_cache

SHOW = "import os; print(os.environ.get('TORCHINDUCTOR_CACHE_DIR'), os.getenv('TRITON_CACHE_DIR'))"


@pytest.fixture
def folder(box, need):
    need(compile_cache._suits(str(box.root)), "a temporary folder on a local disk")
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        box.env.pop(name, None)
    box.script(SHOW)
    return box.home / "cache/compiled-code"


def overfill(folder):
    (folder / "inductor").mkdir(exist_ok=True)
    with open(folder / "inductor/kernel", "wb") as file:
        file.truncate(11 * 10**9)
    os.utime(folder / "measured", (0, 0))


def test_every_job_gets_the_same_private_folder_unless_it_has_its_own(box, folder):
    assert box.run("train.py").lines() == [f"{folder}/inductor None"]
    assert folder.stat().st_mode & 0o777 == 0o700
    (folder / "inductor").mkdir()
    (folder / "inductor/kernel").write_text("code")
    os.utime(folder / "measured", (0, 0))
    assert box.run("--env", "TRITON_CACHE_DIR=/b", "train.py").lines() == [f"{folder}/inductor /b"]
    assert (folder / "inductor/kernel").exists()
    assert box.run("--env", "TORCHINDUCTOR_CACHE_DIR=/a", "train.py").lines() == ["/a None"]


def test_a_folder_that_others_may_write_or_that_is_an_output_is_not_used(box, folder):
    spare = Path(f"/var/tmp/paceline-compiled-code-{os.getuid()}")
    expected = f"{spare}/inductor" if compile_cache._suits("/var/tmp") else "None"
    was_there = spare.exists()
    assert box.run("--output-dir", folder.parent, "train.py").lines() == [f"{expected} None"]
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    assert box.run("train.py").lines() == [f"{expected} None"]
    if not was_there:
        shutil.rmtree(spare, ignore_errors=True)


def test_only_a_local_disk_suits():
    assert not compile_cache._suits("/proc/self") and not compile_cache._suits("/dev/shm")


def test_a_full_cache_is_emptied_but_not_under_another_job(box, folder):
    box.write("waits.py", "import helpers; print('ready'); helpers.until('done')")
    other = box.start("waits.py")
    other.wait_for("ready")
    overfill(folder)
    assert "11.0 GB, and another job uses it" in box.run("train.py").err
    assert (folder / "inductor/kernel").exists()
    box.write("done", "")
    other.finish()
    assert "11.0 GB, so it was emptied" in box.run("train.py").err
    assert not (folder / "inductor/kernel").exists()
