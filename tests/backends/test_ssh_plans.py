"""What `--on ssh` decides without a host."""

import codecs
import json
import subprocess

import pytest

from paceline.backends.run_folder import RunFolder
from paceline.backends.ssh import problems
from paceline.backends.ssh.decisions import MOST_QUICK_DEATHS, HostState, JobOnHosts
from paceline.backends.ssh.log_mirror import LogMirror
from paceline.backends.ssh.on_host.agents import LogPiece
from paceline.job import hostfile
from paceline.job.errors import UsageError


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        (b"a slots=8\nb slots=4", {"a": 8, "b": 4}),
        (codecs.BOM_UTF8 + b"# lab\r\n\r\n a\tslots=8 # big\r\nb\r\n", {"a": 8, "b": None}),
        (b"a max_slots=9 slots = 2\nb max-slots=3\nc slots=0", {"a": 2, "b": 3}),
        (b"me@a\nb\nme@a\nme@a", {"me@a": 3, "b": None}),
    ],
)
def test_a_hostfile_as_people_write_it(tmp_path, text, hosts):
    (tmp_path / "hosts").write_bytes(text)
    assert hostfile.read(tmp_path / "hosts") == hosts


@pytest.mark.parametrize("text", ["a\nb 8", "a\nb slots=x", "a\na slots=2", "a\nb slots=9999"])
def test_a_bad_line_of_a_hostfile_is_named(tmp_path, text):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(UsageError, match="hosts:2: "):
        hostfile.read(tmp_path / "hosts")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ((), "no host was named"),
        (("-o", "hosts=-oProxyCommand=id"), "is not a host"),
        (("-o", "hosts=a$(id)"), "is not a host"),
        (("-o", "hosts=a:22"), "write ssh://a:22"),
        (("-o", "hosts=a,a"), "'a' is listed twice"),
        (("-o", "hosts=a", "--nodes", 2), "--nodes: the job needs 2 hosts"),
        (("-o", "hosts=a", "--gpus", 2), "--gpus: ssh does not support this"),
        (("-o", "hosts=a", "-o", "config=none"), "there is no file 'none'"),
        (("-o", "hostfile=none"), "none: cannot read it"),
    ],
)
def test_a_wrong_call_is_refused_before_any_host_is_dialled(box, options, said):
    box.script("")
    assert said in box.refused("run", "--on", "ssh", "--dry-run", *options, "train.py")


@pytest.mark.parametrize("frontend", ["torchrun", "deepspeed", "accelerate"])
def test_a_front_end_starts_other_machines_only_over_ssh(box, frontend):
    box.script("")
    box.env["HF_HOME"] = str(box.root)
    options = ("-H", "/dev/null") if frontend == "deepspeed" else ()
    assert "only over ssh" in box.refused(frontend, *options, "--on", "slurm", "train.py")
    assert "no host was named" in box.refused(frontend, *options, "--on", "ssh", "train.py")


def test_the_users_check_of_host_keys_stands_and_slots_are_workers(box):
    box.script("")
    box.write("hosts", "a slots=4\nssh://me@b:2222")
    call = ("run", "--on", "ssh", "-o", "hostfile=hosts", "--dry-run", "--json")
    first, second = (
        box.paceline(*call, "train.py").out,
        box.paceline(*call, "--procs=2", "train.py").out,
    )
    assert [[x["config"]["procs"] for x in json.loads(out)] for out in (first, second)] == [
        [4, None],
        [2, 2],
    ]
    _, *options, _ = json.loads(first)[0]["command"]

    def settings(*words):  # -G only prints them
        printed = subprocess.check_output(["ssh", "-G", "-F", "/dev/null", *words], text=True)
        return [line for line in printed.splitlines() if "host" in line.split()[0]]

    assert settings(*options) == settings("-T", "a")
    config = box.write("config", "ForwardAgent yes")
    assert "forwardagent no" in box.execute("ssh", "-G", "-F", config, *options).out


def test_only_a_busy_sshd_is_tried_again_at_once():
    closed = "kex_exchange_identification: Connection closed by remote host"
    assert problems.is_throttled(closed)
    assert not problems.is_throttled(f"jump: Permission denied (publickey).\n{closed}")
    assert not problems.is_throttled(f"channel 0: open failed: connect failed\n{closed}")


def test_a_host_can_write_nothing_but_its_own_logs_here(tmp_path):
    names = ["../node-0000-1.log", "handle.json", "node-0000-2.log", "node-0003-1.log"]
    mirror = LogMirror(RunFolder(tmp_path), 1)
    mirror.add(LogPiece(name, 0, "eA==") for name in names * 2)
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [(names[-1], "x")]
    assert LogMirror(RunFolder(tmp_path), 1).lives == 4


RUNS, IDLE, SILENT = {"is_known": True, "is_alive": True}, {"is_known": True}, {}


@pytest.mark.parametrize(
    ("hosts", "least", "joins"),
    [
        ((RUNS, IDLE), 2, [None, 0]),
        ((IDLE, RUNS), 2, [0, None]),
        ((IDLE, IDLE), 2, [0, None]),
        ((SILENT, RUNS, IDLE), 2, [None, None, 1]),
        ((SILENT, RUNS, IDLE), 3, [None, None, None]),
        ((IDLE, SILENT), 1, [None, None]),  # the other may be training
        ((IDLE, {**IDLE, "gave_up": True}), 2, [None, None]),
        ((RUNS, {**IDLE, "is_dropped": True}), 1, [None, None]),
        ((RUNS, {**IDLE, "quick_deaths": MOST_QUICK_DEATHS}), 1, [None, None]),
    ],
)
def test_which_hosts_get_an_agent(hosts, least, joins):
    states = [HostState(node, str(node), True, **state) for node, state in enumerate(hosts)]
    job = JobOnHosts(states, 0, least, len(hosts), least < len(hosts), 900, is_ending=False)
    assert [getattr(job.whom_to_join(host), "node", None) for host in states] == joins
    assert not any(job._replace(is_ending=True).whom_to_join(host) for host in states)


def test_what_git_ignores_is_named_as_the_job_is_submitted(box):
    box.script("")
    box.write(".gitignore", "build\ndata\n.env\n.mypy_cache\nvenv\n")
    for name in ("build/x", "data/x", ".env", ".mypy_cache/x", "venv/pyvenv.cfg"):
        box.write(name, "")
    command = ("--dry-run", "--on", "ssh", "-o", "hosts=a", "train.py", "--data=data")
    assert "does not get data/, .env, build/, which git ignores" in box.run(*command).err
    box.write(".pacelineignore", "!/data/\n/.env\n/build/\n")
    assert "does not get" not in box.run(*command).err
