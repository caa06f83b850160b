"""`paceline restart`."""

import shutil

import pytest

from support.sandbox import PACELINE

SHOW = """
    import os, sys
    print(*sys.argv[1:], os.environ["MODE"], os.environ["WORLD_SIZE"], os.getcwd())
    print(os.environ["PACELINE_OUTPUT_DIR"], os.environ["ROLE_NAME"])
"""


def test_the_new_run_has_the_same_job_and_output_folder_and_the_code_as_it_is_now(box):
    box.script(SHOW)
    first = box.run("--procs", 2, "--env", "MODE=x", "--name", "job", "train.py", "--lr", 1)
    box.script(SHOW + "    print('edited')")
    assert box.paceline("restart", cwd=box.root).lines() == [*first.lines(), "edited"]
    third = box.paceline("restart", "job", "--", "--", "-h")
    assert third.lines()[:2] == [f"-- -h x 2 {box.work}", first.lines()[1]]
    newest, _, oldest = (run["id"] for run in box.json("ls"))
    assert "Remove both, or add --force" in box.paceline("rm", oldest, code=2).err
    box.paceline("rm", newest)


def test_a_front_ends_run_keeps_its_launchers_ways(box):
    box.script(SHOW)
    env = {"MODE": "x"}
    box.paceline("torchrun", "--role", "trainer", "train.py", "${local_rank}", env=env)
    again = box.paceline("restart", env=env).lines()
    assert again[0].startswith("0 x 1") and again[1].endswith(" trainer")


@pytest.mark.slow
def test_what_cannot_be_continued_is_refused(box):
    box.script("import helpers\nhelpers.mark('up')\nhelpers.until('done')")
    launcher = box.start("train.py")
    box.marked("up")
    box.paceline("stop", launcher.run_id)
    second = box.background(PACELINE, "restart")
    assert second.run_id in box.paceline("restart", launcher.run_id, code=2).err
    box.mark("done")
    second.finish()
    key = {"KEY": "generated-value"}
    box.run("--secret", "KEY", "train.py", key["KEY"], env=key)
    assert "never stored" in box.paceline("restart", env=key, code=2).err
    box.paceline("restart", "--", key["KEY"], env=key)
    shutil.rmtree(box.work)
    assert (
        f"was started in {box.work}"
        in box.paceline("restart", launcher.run_id, cwd=box.root, code=2).err
    )
