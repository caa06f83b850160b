"""A secret's value is in no file that we store."""

from pathlib import Path

import pytest

from paceline.agent.formats.protocol import NodeBroken, RunShell
from paceline.agent.logs.masking import SecretMask
from paceline.agent.node import _masked

CORE = "AbCdEfGhIjKl"
SECRET = f'x\\y"{CORE}0123456789'
ENV = {"WORD": SECRET}


def assert_hidden(box, result):
    stored = [path.read_bytes() for path in box.home.rglob("*") if path.is_file()]
    shown = [box.paceline(*x).stdout for x in (["status"], ["report", "--output=-"])]
    assert not any(
        CORE.encode() in data for data in (*stored, *shown, result.stdout, result.stderr)
    )


def test_in_an_argument_a_variable_and_the_setup(box):
    box.script("""
        import os, sys
        word = os.environ["WORD"]
        assert (sys.argv[1], os.environ["URL"]) == (f"--token={word}", f"https://u:{word}@h/")
        assert open("set-up").read() == word
    """)
    options = ["--env", f"URL=https://u:{SECRET}@h/", "--setup", f"printf %s '{SECRET}' > set-up"]
    assert_hidden(box, box.run("--secret=WORD", *options, "train.py", f"--token={SECRET}", env=ENV))


@pytest.mark.parametrize(
    "statement",
    [
        "raise ValueError('x' * (989 - len(word)) + word + 'y' * 3000)",
        "print(json.dumps(word), [word]); int(word)",
        "metric(**{word: 1}); sys.exit(1)",
        "json.dump(repr(word), open(os.environ['TORCHELASTIC_ERROR_FILE'], 'w')); sys.exit(1)",
    ],
)
def test_in_what_the_script_gives_us(box, statement):
    imports = "import json, os, sys\nfrom paceline.train import metric"
    box.script(f"{imports}\nword = os.environ['WORD']\n{statement}")
    assert_hidden(box, box.run("--secret=WORD", "train.py", env=ENV, code=1))


def test_a_command_for_another_node_is_not_masked():
    mask, command = SecretMask(["1234"]), RunShell(1, "orted -mca ess_base_jobid 2912346112")
    assert _masked(command, mask) == command
    assert _masked(NodeBroken("bad 1234"), mask).message == "bad ***"


@pytest.mark.parametrize("on", ["local", "sagemaker-local"])
def test_a_credential_in_env_is_a_secret_too(box, on):
    box.script("""
        import os, sys
        assert os.environ["HF_TOKEN"] == sys.argv[1] and len(sys.argv[1]) == 15
        assert os.environ["DATABASE"] == f"postgres://me:{sys.argv[1][3:]}@db/x"
        print(os.environ["HF_TOKEN"], os.environ["DATABASE"], os.environ["EOS_TOKEN"])
    """)
    given = {"HF_TOKEN": f"hf_{CORE}", "DATABASE": f"postgres://me:{CORE}@db/x"}
    options = [f"--env={x}={y}" for x, y in {**given, "EOS_TOKEN": "<|endoftext|>"}.items()]
    shell = {"HF_TOKEN": "that-of-the-shell"}
    result = box.run(f"--on={on}", *options, "train.py", f"hf_{CORE}", env=shell)
    assert result.lines() == ["*** *** <|endoftext|>"]
    assert_hidden(box, result)


def test_a_tokenizers_settings_are_no_credentials(box):
    box.script("import sys; print(*sys.argv[1:])")
    options = ("--env=PAD_TOKEN=eos_token", "--env=MAX_TOKEN=10000000")
    box.run(*options, "train.py", "eos_token", 10000000)
    assert box.paceline("restart").lines() == ["eos_token 10000000"]


def test_a_run_that_continues_takes_that_credential_from_the_shell(box):
    box.script("import os; print(os.environ['WANDB_API_KEY'][::-1], os.environ['LABEL_KEY'])")
    box.run(f"--env=WANDB_API_KEY={CORE}", "--env=LABEL_KEY=input_ids", "train.py")
    assert "WANDB_API_KEY is not set" in box.paceline("restart", code=2).err
    result = box.paceline("restart", env={"WANDB_API_KEY": CORE})
    assert result.lines() == [f"{CORE[::-1]} input_ids"]
    assert_hidden(box, result)


def test_no_baseline_and_no_other_option_takes_that_credential(box):
    box.script("from paceline.train import metric; metric(loss=1)")
    check = "check: {hardware: any, run_time: off}"
    box.write("job.yaml", f"command: train.py\nenv: {{DB_PASSWORD: {CORE}}}\n{check}")
    assert "the secret DB_PASSWORD" in box.refused("run", "-f", "job.yaml", f"--name={CORE}")
    box.paceline("check", "--record", "-f", "job.yaml")
    assert CORE not in (box.work / "job.baseline.json").read_text()
    box.paceline("check", "-f", "job.yaml")


@pytest.mark.parametrize("nodes", ["1", "1:2"])
def test_the_default_output_folder_is_private_in_a_store_that_is_not(box, nodes):
    (box.home / "outputs").mkdir(0o755, parents=True)
    box.script("import os; print(os.environ['PACELINE_OUTPUT_DIR'])")
    folder = Path(box.node("--nodes", nodes, "train.py").finish().lines()[0])
    ours = [x for x in (folder, *folder.parents) if box.home in x.parents]
    assert any(x.stat().st_mode & 0o077 == 0 for x in ours)
