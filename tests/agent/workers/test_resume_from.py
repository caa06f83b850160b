"""`--resume-from` and `--resume-args`, for a script with a resume flag of its own."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

from paceline.agent.state.whole_files import is_whole

SAVER = """
    import helpers, os, sys
    print(*sys.argv[1:], sep="|")
    if helpers.rank == 0:
        os.makedirs("out dir", exist_ok=True)
        exec(os.environ.get(f"IN_{helpers.attempt}", ""))
        assert helpers.attempt == int(os.environ["LAST"])
"""
OPTIONS = ("--resume-from", "out dir/*.json", "--resume-args", "--from={checkpoint} 'a $b'")


def writes(name, text="{}"):
    return f"open('out dir/{name}', 'w').write({text!r})"


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [("run", "--nodes", 2), ("torchrun", "--nproc-per-node", 2)])
def test_the_newest_whole_match_of_this_run_is_passed_on(box, launcher):
    box.script(SAVER)
    os.utime(box.write("out dir/9.json", "{}"), (1, 1))
    env = {"LAST": "3", "IN_1": writes("1.json"), "IN_2": writes("2.json", '{"cut')}
    result = box.paceline(*launcher, "--max-restarts", 3, *OPTIONS, "train.py", "-x", env=env)
    lines = [json.loads(x) for x in box.paceline("logs", "--json").out.splitlines()]
    seen = {(x["attempt"], x["text"]) for x in lines if x["stream"] == "stdout"}
    resumed = "-x|--from=out dir/1.json|a $b"
    assert seen == {(0, "-x"), (1, "-x"), (2, resumed), (3, resumed)}
    assert result.err.count("out dir/2.json is incomplete") == 1


def test_a_run_that_continues_another_takes_its_checkpoints_and_a_new_one_does_not(box):
    box.script(SAVER)
    first = box.run(*OPTIONS, "train.py", "-x", env={"LAST": "1", "IN_0": writes("1.json")}, code=1)
    assert first.lines() == ["-x"]
    again = box.run(*OPTIONS, "train.py", "-x", code=2)
    assert "could write over its checkpoints" in again.err and "--fresh" in again.err
    second = box.paceline("restart", "--", "-y", env={"LAST": "0"})
    assert second.lines() == ["-y|--from=out dir/1.json|a $b"]
    third = box.run(*OPTIONS, "train.py", "-x", env={"LAST": "0"})
    assert third.lines() == ["-x"] and "1.json is not this run's" in third.err


def test_a_folder_that_lacks_a_file_of_the_one_before_is_not_whole(box):
    box.script("""
        import helpers, os, sys
        print(*sys.argv[1:])
        for name in () if helpers.attempt else ("9/model", "9/optimizer", "10/model"):
            path = f"{os.environ['PACELINE_OUTPUT_DIR']}/step-{name}"
            os.makedirs(os.path.dirname(path), exist_ok=True)
            open(path, "w").write("x")
        assert helpers.attempt
    """)
    options = ("--resume-from", "$PACELINE_OUTPUT_DIR/step-*", "--resume-args", "{checkpoint}")
    assert box.run("--max-restarts", 1, *options, "train.py").lines()[-1].endswith("/step-9")


@pytest.mark.parametrize("name, save", [("x.pt", torch.save), ("x.safetensors", save_file)])
def test_a_file_that_was_cut_off_anywhere_is_not_whole(tmp_path, name, save):
    path = tmp_path / name
    save({"weight": torch.ones(100)}, path)
    assert is_whole(str(path)) and is_whole(str(tmp_path))
    for size in (path.stat().st_size - 30, 50, 9, 0):
        os.truncate(path, size)
        assert not is_whole(str(path)) and not is_whole(str(tmp_path))


@pytest.mark.parametrize("place", ["$PACELINE_OUTPUT_DIR", "~", "$SAVED"])
def test_brackets_in_a_folders_name_hide_no_checkpoint(box, place):
    box.script(SAVER)
    options = ("--resume-from", f"{place}/*.json", "--resume-args", "{checkpoint}")
    env = {
        "LAST": "1",
        "IN_0": "open('lr[1]/1.json', 'w').write('{}')",
        "HOME": f"{box.work}/lr[1]",
        "SAVED": "~",
    }
    result = box.run("--max-restarts", 1, "--output-dir", "lr[1]", *options, "train.py", env=env)
    assert result.lines()[-1] == f"{box.work}/lr[1]/1.json"


@pytest.mark.parametrize(
    "text, expected",
    [('{"a": 1}\n{"a": 2}\n', True), ('{"a": 1}\n{"a', False), ("\ufeff[]", True), ("\n", False)],
)
def test_a_log_of_json_records_is_whole_if_its_last_one_is(tmp_path, text, expected):
    (tmp_path / "log.json").write_text(text, "utf-8")
    assert is_whole(str(tmp_path)) == expected


def test_a_continued_run_is_given_only_the_options_that_were_typed(box):
    box.script("")
    for options, is_limited in [((), False), (("--join-timeout", "15m"), True)]:
        box.run("--nodes", 2, "--setup", "true", *options, "train.py")
        box.paceline("restart")
        config = box.home / "runs" / box.json("status")["id"] / "node-0.json"
        assert json.loads(config.read_text())["must_join_in_time"] == is_limited


def test_options_that_make_no_sense_alone_are_refused(box):
    box.script("")
    assert "Add --resume-args" in box.refused("run", "--resume-from", "*.pt", "train.py")
    assert "Add --resume-from" in box.refused("run", "--resume-args", "-r", "train.py")
    assert "Close the quote" in box.refused("run", *OPTIONS[:3], "'x", "train.py")
    assert "Use --resume-from" in box.refused("run", "--resume", "--no-python", "true")
