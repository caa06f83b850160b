"""Flags, job files and targets."""

import json
import subprocess
import sys

import pytest

from paceline.agent import emit
from paceline.agent.formats import agent_config
from paceline.agent.frameworks import catalogue
from paceline.cli.run import run
from paceline.job import hostfile, ignoring, jobfile, options, targets, values
from paceline.job.errors import UsageError
from paceline.job.load import load
from paceline.job.options import OPTIONS

CLEAN = """\
# café
command: python train.py --lr 1e-4 "a b"
max-restarts: 2
nproc_per_node: 3
time: 12:00:00
env:
  A: 3.10
  B: NO
  C: 010
  D: null
  E:
"""


def read(tmp_path, content):
    path = tmp_path / "job.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load({}, path, ["local"])[0]


def test_scalars_stay_as_typed(tmp_path):
    job = read(tmp_path, CLEAN)
    assert job.command == ("train.py", "--lr", "1e-4", "a b")
    assert job.env == {"A": "3.10", "B": "NO", "C": "010", "D": "null", "E": ""}
    assert (job.max_restarts, job.procs, job.time) == (2, 3, 43200)
    listed = read(tmp_path, "command: [-m, pkg, 1e-4, 3.10, NO, 010, ~, 2020-01-01]")
    assert listed.command == ("-m", "pkg", "1e-4", "3.10", "NO", "010", "~", "2020-01-01")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    saved = CLEAN.replace("\n", newline).encode(encoding)
    assert read(tmp_path, saved) == read(tmp_path, CLEAN)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    ("name", "reader"),
    [
        ("job.yaml", jobfile.read),
        ("paceline.toml", targets.read),
        ("hosts", hostfile.read),
        (".pacelineignore", lambda path: ignoring.rules_in(path.parent)),
        (".gitignore", lambda path: ignoring.rules_in(path.parent)),
    ],
)
def test_no_encoding_is_guessed(tmp_path, name, reader, encoding):
    if (name, encoding) not in (("job.yaml", "utf-16"), (".gitignore", "cp1252")):
        (tmp_path / name).write_text("# café" if encoding == "cp1252" else "# cafe", encoding)
        with pytest.raises(UsageError, match=f"{name}:1: this is not UTF-8 text. Save it as UTF-8"):
            reader(tmp_path / name)


def test_anchors_merges_blocks_and_empty_values(tmp_path):
    text = "---\nversion: 1\nname: &n x\nprocs:\nenv: {<<: {A: 1, B: 1}, B: *n}\n"
    job = read(tmp_path, text + "command: |\n  t.py \\\n  --a\n  1\n---\n")
    assert (job.env, job.procs, job.command) == ({"A": "1", "B": "x"}, "auto", ("t.py", "--a", "1"))


def test_a_folded_command_with_backslashes(tmp_path):
    job = read(tmp_path, "command: >\n  t.py \\\n  --a 1 \\\n  --b 'c \\ d'\n")
    assert job.command == ("t.py", "--a", "1", "--b", "c \\ d")


BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 9)}]\n"
    for old, new in zip("abcdefghijk", "bcdefghijkl", strict=True)
)


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("command: t.py\nmax_restart: 1", 2, "Did you mean 'max_restarts'?"),
        ("command: t.py\nzzz: 1", 2, "The keys are: check, code, cold"),
        ("procs: 1\ncommand: t.py\nprocs: 2", 3, "repeats the key on line 1"),
        ("max-restarts: 1\nmax_restarts: 2", 2, "repeats the key at"),
        ("env:\n  A: 1\n  A: 2", 3, "'A' repeats the key on line 2"),
        ("command: t.py\nnodes: 4:2", 2, "as in 2:4"),
        ("command: t.py\nprocs: 1.5", 2, "whole number from 1 to 1024, or auto"),
        ("command: t.py\ngrace: soon", 2, "Write 90, 90s"),
        ("command: t.py\ncold: maybe", 2, "true or false"),
        ("command: t.py\nenv: {A: [1]}", 2, "expected one value"),
        ('command: t.py\nenv: {A: "\\0"}', 2, "NUL"),
        ('command: t.py\nenv: {A: "\\ud800"}', 2, "not valid text"),
        ("command: t.py 'open", 1, "Close the quote"),
        ("command: python -O t.py", 1, "PYTHONOPTIMIZE"),
        ("command: t.py\nenv:\n\tA: 1", 3, "Use spaces"),
        ("command: t.py\n  procs: 2", 2, "not valid YAML"),
        ("command: t.py\n\x01", 2, "not valid YAML"),
        ("command: !!python/object/apply:os.system [x]", 1, "not supported"),
        ("command: &a [*a]", 1, "no anchor"),
        ("command: t.py\n---\ncommand: u.py", 3, "one document"),
        ("- t.py", 1, "must be a mapping"),
        ("", 1, "must be a mapping"),
        ("version: 2", 1, "Upgrade"),
        (b"command: t.py\nname: caf\xe9", 2, "Save it as UTF-8"),
        pytest.param("command: " + "[" * 100_000, 1, "more than 16 levels", id="nested"),
        pytest.param(BOMB, 5, "aliases expanded", id="bomb"),
        pytest.param("#" * 200_000, None, "larger than 128 KiB", id="large"),
    ],
)
def test_a_bad_file_gets_its_line_and_a_remedy(tmp_path, text, line, said):
    with pytest.raises(UsageError) as caught:
        read(tmp_path, text)
    assert str(caught.value).startswith(f"{tmp_path}/job.yaml{f':{line}' if line else ''}: ")
    assert said in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "no script was named"),
        (["trian.py"], "no script 'trian.py'. Did you mean 'train.py'?"),
        (["."], "is a folder"),
        (["-m", "json.nothing"], "finds no module 'json.nothing'"),
        (["-m"], "no script or module"),
        (["torchrun", "train.py"], "name the training script"),
        (["--no-python", "./train.py"], "chmod +x"),
        (["--no-python", "nothing"], "no program 'nothing'"),
        (["--nodes", "4:2", "train.py"], "--nodes: 4:2 has its minimum above its maximum"),
        (["--procs", "0", "train.py"], "--procs: got '0'"),
        (["--max-restarts", "-1", "train.py"], "--max-restarts: got '-1'"),
        (["--time", "0", "train.py"], "above zero"),
        (["--name", "", "train.py"], "--name: the value is empty"),
        (["--env", "A", "train.py"], "Write NAME=VALUE"),
        (["--secret", "UNSET_HERE", "train.py"], "UNSET_HERE is not set"),
        (["--secret", "A=hunter2", "train.py"], "export 'A' in your shell.\n"),
        (["--procs", "2", "--show-ranks", "2", "train.py"], "the last rank is 1"),
        (["--python", "/bin/true", "train.py"], "not a working Python"),
        (["--output-dir", "train.py/out", "train.py"], "not a folder that you can write to"),
        (["--on", "locl", "train.py"], "Did you mean 'local'?"),
        (["--json", "train.py"], "goes with --dry-run"),
        (["-f", "missing.yaml"], "missing.yaml: cannot read it"),
        (["-f", "/dev/zero"], "larger than"),
        (["-f", "job.yaml"], "job.yaml:2: command: there is no script 'gone.py'"),
    ],
)
def test_a_wrong_call_starts_nothing(box, arguments, said):
    box.script("")
    box.write("job.yaml", "procs: 1\ncommand: gone.py")
    assert said in box.refused("run", *arguments)


def plan(box, *arguments, **options):
    (request,) = json.loads(box.run("--dry-run", "--json", *arguments, **options).out)
    assert not box.home.exists()
    return request


def test_flags_win_over_the_file_and_the_file_over_the_target(box):
    box.write("jobs/train.py", "")
    box.write("jobs/job.yaml", "command: train.py\non: big\nprocs: 2\ngrace: 5\nenv: {B: file}")
    target = """
        [targets.big]
        backend = "local"
        procs = 8
        max-restarts = 4
        env = { A = 3.10, B = "target", C = "target" }
    """
    box.write("paceline.toml", target)
    request = plan(box, "-f", "jobs/job.yaml", "--grace", "1m", "--env", "C=flag")
    assert (request["procs"], request["max_restarts"], request["grace"]) == (2, 4, 60)
    assert request["env"] == {"A": "3.10", "B": "file", "C": "flag"}
    assert request["command"] == ["jobs/train.py"]


def test_the_nearest_project_file_wins_over_the_users(box):
    table = '[targets.{}]\nbackend = "local"\nprocs = {}\n'
    box.write(
        "config/paceline/paceline.toml", table.format("a", 2) + table.format("b", 3), box.root
    )
    box.write("paceline.toml", table.format("a", 4))
    below = box.write("deep/train.py", "").parent
    assert plan(box, "--on", "a", "train.py", cwd=below)["procs"] == 4
    assert plan(box, "--on", "b", "train.py", cwd=below)["procs"] == 3


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('[targets.a]\nbackend = "local"\nprocz = 1', ":3: unknown key 'procz'. Did you mean"),
        (
            '[targets.b]\nbackend = "local"\nprocs = 1\n[targets.a]\nbackend = "local"\nprocs = 0',
            ":6: procs",
        ),
        ("[targets.a]\nprocs = 1\nprocs = 2\n", ":3: not valid TOML"),
        ("[targets.a]\nprocs = 1", ":1: target 'a' names no back end"),
        ('[targets.a]\nbackend = "lokal"', ":2: 'lokal' is not a back end. Did you mean 'local'?"),
        ("[target.a]", ":1: unknown key 'target'. Did you mean 'targets'?"),
        pytest.param("a = " + "[" * 50_000, "nested too deeply", id="nested"),
    ],
)
def test_a_bad_target(box, text, said):
    box.script("")
    box.write("paceline.toml", text)
    assert said in box.refused("run", "--on", "a", "train.py")


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("90", 90),
        ("90s", 90),
        ("15m", 900),
        ("2h", 7200),
        ("12:00:00", 43200),
        ("1h30m", 5400),
        ("1-00:00:01", 86401),
        ("0.5", 0.5),
        ("500ms", 0.5),
        ("2 H", 7200),
    ],
)
def test_durations(typed, seconds):
    assert values.duration(typed) == seconds


@pytest.mark.parametrize("typed", ["", "-1", "nan", "inf", "1e9", "30:00", "5x", "9" * 99, "٣"])
def test_what_is_no_duration(typed):
    with pytest.raises(ValueError, match=r"duration|ten years"):
        values.duration(typed)


def test_every_key_has_a_flag_and_every_flag_a_key():
    flags = {parameter.name for parameter in run.params} - {"file", "module", "dry_run", "as_json"}
    assert flags == set(OPTIONS) - {"check"}


def test_the_table_agrees_with_the_agent_which_cannot_import_it():
    assert (options.FRAMEWORKS, options.STRATEGIES) == (catalogue.NAMES, emit.STRATEGIES)
    assert {*options.marked(options.Mark.MAY_HOLD_SECRETS)} == {
        *agent_config.WITH_PLACEHOLDERS,
        "notify",
    }
    assert OPTIONS["max_restarts"].kind.read(agent_config.UNLIMITED)


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "paceline", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "click" in done.stderr and "why" in done.stdout
    assert not any(name in done.stderr for name in ("pydantic", "ruamel", "paceline.agent"))


def test_a_name_that_the_locale_cannot_spell(box):
    box.write("job.yaml", "command: Ri\u00eb.py")
    only_ascii = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for command in ("run", "check"):
        assert "LC_ALL=C.UTF-8" in box.refused(command, "-f", "job.yaml", env=only_ascii)
