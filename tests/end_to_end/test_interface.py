"""The public interface and the stored formats, which every later release must keep."""

import inspect
import json
import os
import re
import shutil

import click
import jsonschema
import pytest
from ruamel.yaml import YAML

import paceline
from paceline import backends, flyte, plugin, train
from paceline.agent.formats.agent_config import AgentConfig
from paceline.cli.main import paceline as cli
from paceline.job.options import OPTIONS
from support.sandbox import PACELINE, ROOT
from support.stored import without_newer_keys

PINNED = ROOT / "tests/fixtures/interface.txt"
SCHEMA = ROOT / "docs/job.schema.json"


def keys(prefix, value):
    if isinstance(value, list):
        return {key for item in value for key in keys(prefix, item)}
    if not isinstance(value, dict):
        return set()
    own = {f"{prefix}.{key}" for key in value}
    return own | {key for name, item in value.items() for key in keys(f"{prefix}.{name}", item)}


def signatures(name, thing):
    """An argument a line, so that one more is one more line."""
    yield name
    if inspect.isclass(thing):
        members = {n: x for n, x in vars(thing).items() if not n.startswith("_") or n == "__init__"}
        for member, value in members.items():
            yield from signatures(f"{name}.{member}", value)
    elif inspect.isfunction(thing):
        for at, parameter in enumerate(inspect.signature(thing).parameters.values()):
            place = f"{at}: " * (parameter.kind is parameter.POSITIONAL_OR_KEYWORD)
            yield f"{name}({place}{parameter.replace(annotation=parameter.empty)})"


def test_the_public_interface_is_the_pinned_one(box):
    """A line that is changed or removed needs an upgrade step in the changelog."""
    found = {f"job key {name}" for name in json.loads(box.paceline("schema").out)["properties"]}
    for name, command in cli.commands.items():
        flags = [flag for x in command.params if isinstance(x, click.Option) for flag in x.opts]
        found |= {f"paceline {name} {flag}".strip() for flag in ("", *flags)}
    for name in ("torchrun", "accelerate", "deepspeed"):
        flags = re.findall(r"--[\w-]+", box.paceline(name, "-h").out)
        found |= {f"paceline {name} {flag}" for flag in flags}
    for module in (paceline, train, flyte, plugin):
        for name in module.__all__:
            found.update(signatures(f"{module.__name__}.{name}", getattr(module, name)))

    box.script("""
        import helpers, os
        from paceline.train import metric
        metric(), metric()
        print(*os.environ)
        if os.path.exists("hold"):
            assert helpers.attempt
            helpers.mark("up")
            helpers.forever()
    """)
    given = set(box.run("train.py").lines()[0].split()) - box.env.keys()
    given -= {"LC_CTYPE", "TORCHINDUCTOR_CACHE_DIR"}  # these depend on the machine
    found |= {f"variable {name}" for name in given}
    found |= keys("json logs", json.loads(box.paceline("logs", "--json").out))
    box.write("job.yaml", "command: train.py")
    for command in (["compare", "--vary=x=1,2", "--repeats=2"], ["check", "--record"], ["doctor"]):
        found |= keys(f"json {command[0]}", box.json(*command, "-f", "job.yaml"))
    box.mark("hold")
    run = box.json("run", "--detach", "--max-restarts=1", "-f", "job.yaml")
    box.marked("up")
    found |= keys("json run", run) | keys("json stacks", box.json("stacks"))
    found |= keys("json status", box.json("status"))
    box.paceline("stop", run["id"])
    for command in ("ls", "why", "report"):
        found |= keys(f"json {command}", box.json(command))
    found = {x for x in found if not x.startswith(("json compare.best.", "json status.left_out."))}
    found.discard("json compare.variants.settings.x")
    if os.environ.get("PIN_THE_INTERFACE"):
        PINNED.write_text("\n".join(sorted(found.union(PINNED.read_text().splitlines()))) + "\n")
    assert found == set(PINNED.read_text().splitlines())


def test_a_stored_run_with_progress_and_a_slow_rank_opens_whole(box):
    shutil.copytree(ROOT / "tests/fixtures/format-1", box.home)
    expected = json.loads((ROOT / "tests/fixtures/format-1/expected.json").read_text())
    for reference, commands in expected.items():
        for command, stored in commands.items():
            assert without_newer_keys(box.json(command, reference), stored) == stored
    assert "Slow ranks" in box.paceline("report", "stored", "--output=-").out
    assert "attempt 1" in box.paceline("logs", "stored").lines(1)


def test_stored_orders_are_read_with_defaults_for_the_newer_fields():
    config = AgentConfig.read(ROOT / "tests/fixtures/format-1/runs/a76e9bb5/node-0.json")
    assert config.dialect.gives_ranks and not config.dialect.passes_local_rank


def test_what_the_first_release_stored_opens_whole(box):
    stored = ROOT / "tests/fixtures/release-1"
    shutil.copytree(stored / "home", box.home)
    shutil.copytree(stored / "work", box.work, dirs_exist_ok=True)
    for command in ("status", "why", "report"):
        expected = json.loads((stored / f"{command}.json").read_text())
        assert without_newer_keys(box.json(command), expected) == expected
    logs = box.paceline("logs")
    assert sorted((logs.out + logs.err).split("\n")) == sorted(
        (stored / "logs.txt").read_text().split("\n")
    )
    assert box.paceline("logs", "--attempt=2", "--rank=1").out == "[1] attempt 2\n"
    assert AgentConfig.read(next(box.home.glob("runs/*/node-1.json"))).node_rank == 1
    assert box.json("check", "-f", "job.yaml")["metrics"][0]["baseline"] == 0.9


def test_a_stored_baseline_holds(box):
    shutil.copytree(ROOT / "tests/fixtures/baseline-format-1", box.work, dirs_exist_ok=True)
    lines = box.json("check", "-f", "job.yaml")["metrics"]
    assert [(x["metric"], x["baseline"]) for x in lines] == [("accuracy", 0.9), ("loss", 0.25)]
    box.paceline("check", "-f", "job.yaml", env={"PENALTY": "0.1"}, code=1)


@pytest.mark.parametrize("name", ["", *cli.commands])
def test_each_help_has_examples_that_parse(box, name):
    text = box.paceline(*name.split(), "--help").out
    calls = [x.split() for x in text.partition("Example")[2].split("\n") if "  paceline " in x]
    assert calls
    for _, command, *words in calls:
        words = words[: next((at for at, x in enumerate(words) if x.startswith(">")), None)]
        cli.commands[command].make_context(command, words)


def test_the_help_puts_first_what_a_beginner_needs(box):
    first_group = box.paceline("run", "--help").out.split("\n\n")[3]
    flags = re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", first_group)
    assert flags == ["--procs", "--nodes", "--max-restarts", "--resume", "--on", "--file"]
    listed = re.findall(r"(?m)^  ([a-z]+)  +[A-Z]", box.paceline("--help").out)
    assert listed[0] == "run" and sorted(listed) == sorted(cli.commands)
    for name, command in cli.commands.items():
        text = command.get_help(click.Context(command, info_name=name))
        for option in (x for x in command.params if isinstance(x, click.Option)):
            assert option.opts[-1] in text and option.help.endswith("."), (name, option)


@pytest.mark.slow
def test_bash_completes_commands_options_values_and_runs(box):
    box.write("paceline.toml", '[targets.big]\nbackend = "slurm"')
    box.script("")
    for name in ("mine", "m$(touch hacked)"):
        box.run("--name", name, "train.py")

    def offered(line):
        script = f"""eval "$({PACELINE} completion bash)"
            COMP_WORDS=(paceline {line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _paceline_completion {PACELINE}; echo "${{COMPREPLY[@]}}" """
        return box.execute("bash", "-c", script).out.split()

    assert offered("sta") == ["stacks", "status"]
    assert offered("run --max") == ["--max-restarts"]
    assert offered("run --strategy f") == ["fast_ddp", "fsdp"]
    assert offered("acc") == ["accelerate"]
    assert offered("accelerate launch --mixed") == ["--mixed_precision"]
    assert (
        offered("deepspeed --num_gpus 2 --max") == offered("torchrun --max") == ["--max-restarts"]
    )
    assert offered("doctor --on b") == ["big"]
    assert offered("run --on big -o pa") == offered("run --on slurm -o pa") == ["partition"]
    assert offered("run --on ssh -o host") == ["hosts", "hostfile"]
    assert offered("run --max-restarts a") == offered("run --hang-timeout a") == ["auto"]
    assert offered("run --hold o") == ["off"] and offered("rest") == ["restart"]
    assert offered("why m") == offered("rm m") == offered("restart m") == ["mine"]


@pytest.mark.slow
def test_the_schema_is_the_published_one_and_agrees_with_the_reader(box):
    schema = json.loads(box.paceline("schema").out)
    assert schema == json.loads(SCHEMA.read_text()) and {*OPTIONS} < {*schema["properties"]}
    jsonschema.Draft7Validator.check_schema(schema)
    assert schema["properties"]["on"]["examples"] == list(backends.NAMES)
    assert {"hosts", "sbatch", "gang", "patch"} < schema["properties"]["option"][
        "properties"
    ].keys()
    box.script("")
    good = [
        "nodes: 1:2",
        "nproc-per-node: auto",
        "time: 12:00:00",
        "grace: 1.5",
        "cold: yes",
        "name:",
    ]
    good += ["hang-timeout: off", "env: {A: 1, B: }", "env: [A=1]", "check: {quality: 0.9}"]
    bad = ["node: 2", "procs: 0", "time: soon", "strategy: zero", "env: {A: [1]}", "version: 2"]
    for line in (*good, *bad):
        path = box.write("job.yaml", f"command: [train.py, --lr, 1e-4]\n{line}")
        valid = jsonschema.Draft7Validator(schema).is_valid(YAML(typ="safe").load(path))
        assert valid == (line in good), line
        box.run("--dry-run", "-f", path, code=2 * (not valid))
