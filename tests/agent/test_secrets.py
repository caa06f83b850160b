"""A secret's value is in no file that we store."""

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
