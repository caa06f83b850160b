"""Stopping a worker leaves nothing that blocks the next attempt or fills the machine."""

import pytest

from support.mounts import with_a_tmpfs

FAIL_ONCE = """
    helpers.mark(f"made-{helpers.attempt}-{helpers.rank}")
    if not helpers.attempt:
        helpers.until("made-0-0", "made-0-1")
        assert helpers.rank == 0
        helpers.forever()
"""


def run_twice(box, need):
    shell = "$paceline run --procs 2 --max-restarts 1 train.py; ls /dev/shm"
    return with_a_tmpfs(box, need, "/dev/shm", "64m", shell)


@pytest.mark.parametrize("on_sigterm", ["SIG_DFL", "SIG_IGN"])
def test_the_resource_tracker_frees_a_name_before_the_next_attempt(box, need, on_sigterm):
    box.script(f"""
    import helpers, signal
    from multiprocessing.shared_memory import SharedMemory
    signal.signal(signal.SIGTERM, signal.{on_sigterm})
    index = SharedMemory(f"index{{helpers.rank}}", create=True, size=1 << 20)
    {FAIL_ONCE}""")
    assert run_twice(box, need).out == ""


@pytest.mark.slow
def test_torchs_manager_frees_its_files_after_a_failure_and_a_success(box, need):
    box.script(f"""
    import helpers, torch
    torch.multiprocessing.set_sharing_strategy("file_system")
    cache = torch.zeros(1 << 18).share_memory_()
    {FAIL_ONCE}""")
    assert run_twice(box, need).out == ""


def test_a_file_that_an_earlier_attempt_left_is_named(box):
    box.script("""
        import time
        time.sleep(0.02)  # a file's time is coarser than the clock
        open("taken", "x")
        raise ValueError
    """)
    box.run("--max-restarts", 1, "train.py", code=1)
    assert "an earlier attempt left taken behind" in box.json("why")["message"]
    assert "earlier attempt" not in box.run("train.py", code=1).err


def test_shared_memory_that_earlier_attempts_left_is_named(box, need):
    box.script("""
        import helpers
        open(f"/dev/shm/buffer{helpers.attempt}", "wb", 0).write(bytes(3 << 20))
        open(f"/dev/shm/more{helpers.attempt}", "wb", 0).write(b"x")
        raise ValueError
    """)
    result = with_a_tmpfs(box, need, "/dev/shm", "5m", "! $paceline run --max-restarts 1 train.py")
    assert (
        "3 MiB of shared memory date from earlier attempts, such as /dev/shm/buffer0" in result.err
    )
