"""A secret's value, typed into any option, is refused or is nowhere but in the private file."""

import base64
import dataclasses
import json
import zipfile
from importlib import import_module

import pytest

from paceline.agent.formats.agent_config import TOKEN_VARIABLE
from paceline.cli import launch
from paceline.cli.main import paceline as cli
from paceline.job.errors import UsageError
from paceline.job.options import OPTIONS
from paceline.job.settings import Setting
from paceline.runs.submit import plan
from support.clouds import oci
from support.clouds.sagemaker import ROLE
from support.leaks import joined_code, places_of

WORD = "made0up0hunter2"
REFUSAL = "holds the value of the secret KEY"
CLUSTER = pytest.mark.cluster

CARRIED = {
    "on_event": f"echo told {WORD}; exit 3",
    "command": ["train.py", f"--token={WORD}"],
    "env": [f"URL=https://me:{WORD}@host/"],
    "setup": f"echo {WORD}",
    "health_check": f"test {WORD} = $KEY",
    "resume_from": f"$PACELINE_OUTPUT_DIR/*/{WORD}",
    "resume_args": f"--from {{checkpoint}} --again {WORD}",
}
# Every option also gets the bare value, so one that is added later is tested too.
SHAPES = {
    "command": [[f"{WORD}.py"], [f"/{WORD}/python3", "train.py"], ["-m", WORD]],
    "env": [[f"{WORD}=1"], {WORD: "1"}],
    "secret": [["KEY", WORD]],
    "option": [[f"{x}={WORD}"] for x in ("hp.x", "hosts", "namespace", "sbatch.comment", "tag")],
    "gpus": [f"{WORD}:1"],
    "mount": [f"pvc://{WORD}:/data", f"s3://lab/{WORD}:/data", f"/data:/{WORD}"],
    "output_dir": [f"/tmp/{WORD}", f"pvc://{WORD}", f"s3://lab/{WORD}", f"oci://b@n/{WORD}"],
    "check": [{WORD: "1%"}],
}
FLOW = {"on": "kubeflow", "image": "x"}
PLANNED = {
    "local": {},
    "ssh": {"on": "ssh", "option": ["hosts=localhost"]},
    "slurm": {"on": "slurm"},
    "slurm-image": {"on": "slurm", "image": "x"},
    "kubernetes": {"on": "kubernetes", "image": "x"},
    **{x: FLOW | {"option": [f"kind={x}"]} for x in ("pytorchjob", "jaxjob", "trainjob")},
    "oci": {"on": "oci", "image": "x", "option": [x[2:] for x in oci.SETTINGS]},
    "sagemaker": {
        "on": "sagemaker",
        "image": "x",
        "option": [f"role={ROLE}", "instance_type=ml.g5.xlarge"],
    },
    "sagemaker-local": {"on": "sagemaker-local"},
    "plugin": {"on": "inline"},
}
INLINE = """
    import dataclasses
    from paceline.plugin import Scheduler
    class Inline(Scheduler):
        settings, resources = ("tag",), ("gpus",)
        def plan(self, job):
            return dataclasses.asdict(job)
        submit = state = cancel = None
"""
SCRIPT = """
    import os, sys
    word, out = os.environ["KEY"], os.environ["PACELINE_OUTPUT_DIR"]
    print(sys.argv, os.environ["URL"])
    assert (sys.argv[1], os.environ["URL"]) == (f"--token={word}", f"https://me:{word}@host/")
    if "--from" not in sys.argv:
        os.mkdir(f"{out}/saved")
        open(f"{out}/saved/{word}", "w").write("weights")
        raise ValueError(word)
    assert sys.argv[2:] == ["--from", f"{out}/saved/{word}", "--again", word]
    os.remove(sys.argv[3])
"""


@pytest.fixture(autouse=True)
def planted(box):
    box.script(SCRIPT)
    box.env["KEY"] = WORD


def is_the_private_file(thing):
    return isinstance(thing, str | dict) and TOKEN_VARIABLE in thing


def all_that_is_sent(options, dry):
    job, context = launch.prepare({name: Setting(x, name) for name, x in options.items()}, None)
    planned = plan(job, context._replace(dry=dry))
    payload = planned.payload
    if job.on in ("ssh", "slurm"):
        payload = [part for part in payload if not is_the_private_file(part)]
    code = joined_code(planned.requests) if "kube" in job.on else None
    return [planned._replace(payload=payload, secrets={}), code]


@pytest.mark.parametrize("place", PLANNED)
def test_no_option_brings_it_into_a_request(box, monkeypatch, place):
    box.install("inline", INLINE)
    box.write("inline-1.dist-info/METADATA", "Name: inline\nVersion: 1", box.site)
    points = "[paceline.backends]\ninline = inline:Inline"
    box.write("inline-1.dist-info/entry_points.txt", points, box.site)
    monkeypatch.syspath_prepend(box.site)
    monkeypatch.chdir(box.work)
    for name in ("KEY", "PACELINE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, box.env[name])
    base = {"secret": ["KEY"], **CARRIED, **PLANNED[place]}
    for dry in (False, True):
        assert not list(places_of(WORD, all_that_is_sent(base, dry)))
        address = {"notify": f"http://127.0.0.1:1/{WORD}", "secret": [], "command": "train.py"}
        assert not list(places_of(WORD, all_that_is_sent(address | PLANNED[place], dry)))
    for option in OPTIONS:
        bare = [] if option in CARRIED.keys() - {"command", "env"} or option == "secret" else [WORD]
        for value in (*bare, *SHAPES.get(option, ())):
            with pytest.raises(UsageError, match=REFUSAL) as refused:
                all_that_is_sent(base | {option: value}, False)
            assert WORD not in str(refused.value)


@pytest.mark.parametrize(
    "place",
    [
        "local",
        "sagemaker_local",
        *(pytest.param(x, marks=CLUSTER) for x in ("ssh", "slurm", "plugin", "oci", "sagemaker")),
    ],
)
def test_the_script_gets_it_and_no_file_or_log_does(box, request, place):
    cluster = request.getfixturevalue(place)
    job = box.write("job.yaml", json.dumps(CARRIED), box.root)
    options = ("--nodes=1", "--secret=KEY", "--max-restarts=1", "--restart-delay=0", "-f", job)
    result = box.run(*cluster.on, *options)
    assert "--on-event exited with 3: told ***" in result.err
    assert "resuming from" in result.err and "me:***@host" in result.out
    job.unlink()
    for mark in box.root.rglob(f"{WORD}.sagemaker-upload*"):  # named after the script's own file
        mark.unlink()
    shown = [box.paceline(*x).stdout for x in (["status", "--json"], ["report", "--output=-"])]
    sent = [getattr(cluster, name, None) for name in ("requests", "log")]
    assert not list(places_of(WORD, [box.root, result.stdout, result.stderr, shown, sent]))


@pytest.mark.parametrize("secret", [f"{WORD}\n", f'a"\\{WORD}', f"first line\n{WORD}"])
def test_a_line_of_it_or_its_json_is_carried_too(box, secret):
    box.script("import json, sys; json.dump([x[::-1] for x in sys.argv[1:]], open('got', 'w'))")
    arguments = [secret, secret.splitlines()[-1], json.dumps({"key": secret})]
    box.run("--secret=KEY", "train.py", *arguments, env={"KEY": secret})
    assert json.loads((box.work / "got").read_text()) == [x[::-1] for x in arguments]
    assert not list(places_of(WORD, box.root))


def test_one_that_would_be_split_into_words_is_refused(box):
    options = ("--secret=KEY", "--resume-from=x", f"--resume-args=--key {WORD} two")
    assert REFUSAL in box.refused("run", *options, "train.py", env={"KEY": f"{WORD} two"})


def test_the_arguments_of_a_restart(box):
    box.script("""
        import helpers, os, sys
        helpers.mark("up")
        if sys.argv[1:] != [os.environ["KEY"]]:
            helpers.forever()
    """)
    launcher = box.start("--secret=KEY", "train.py")
    box.marked("up")
    box.paceline("restart", "--", WORD)
    launcher.finish()
    box.paceline("restart", "--", WORD)
    assert not list(places_of(WORD, box.root))


@pytest.mark.parametrize(
    "words",
    [
        ["compare", "--secret=KEY", f"--vary=token=a,{WORD}"],
        ["compare", "--secret=KEY", "--vary=lr=1,2", f"--metric={WORD}"],
        ["node", "--secret=KEY", f"--coordinator=[::1%{WORD}]:0"],
    ],
    ids=["vary", "metric", "coordinator"],
)
def test_the_options_of_other_commands(box, words):
    said = box.refused(*words, "train.py")
    assert REFUSAL in said and WORD not in said


@pytest.mark.parametrize("name", ["torchrun", "accelerate", "deepspeed"])
def test_the_flags_of_a_front_end(box, monkeypatch, name):
    """They get their secrets from a target."""

    def attend(job, context, _, __, warnings):
        raise Started(plan(job, context)._replace(secrets={}), warnings)

    box.write("paceline.toml", '[targets.mine]\nbackend = "local"\nsecret = ["KEY"]')
    monkeypatch.chdir(box.work)
    monkeypatch.setattr(launch, "attend", attend)
    for variable in ("KEY", "PACELINE_HOME", "XDG_CONFIG_HOME", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(variable, box.env[variable])
    monkeypatch.setenv("HF_HOME", str(box.root))
    first = {"accelerate": ["launch"], "torchrun": ["--tee=3", "--master-port=1"]}.get(name, [])
    outcomes = []
    for option in import_module(f"paceline.cli.frontends.{name}").SYNTAX.options.values():
        if not option.is_switch and option.name != "on":
            words = [name, *first, "--on=mine", f"{option.flag}={WORD}", "train.py"]
            with pytest.raises((Started, UsageError)) as ended:
                cli.main(words, standalone_mode=False)
            if ended.type is Started:
                assert not list(places_of(WORD, ended.value.args)), option.flag
            outcomes.append(ended.type is Started or REFUSAL in str(ended.value))
    assert sum(outcomes) > 10


class Started(Exception):
    pass


def test_a_flyte_task_names_no_secrets():
    """Flyte passes its own. If that changes, its options belong in the first test."""
    from paceline.flyte.config import Distributed

    assert "secret" not in {field.name for field in dataclasses.fields(Distributed)}


def test_the_search_sees_into_archives_and_base64(tmp_path):
    with zipfile.ZipFile(tmp_path / "job.pyz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("orders.json", base64.b64encode(f"a long way to {WORD} and on".encode()))
    assert list(places_of(WORD, tmp_path)) == [f"{tmp_path}/job.pyz/orders.json"]
