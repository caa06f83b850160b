"""`paceline deepspeed`, and the same command lines under `deepspeed`.

Each call names its hostfile, so that this machine's own /job/hostfile is never used.
"""

import argparse
import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from paceline.cli.frontends import deepspeed
from paceline.job.errors import UsageError
from support.launchers import assert_same, assert_takes_every_option, seen_by_workers
from support.sandbox import BIN, PACELINE

OURS = [PACELINE, "deepspeed"]
THEIRS = [BIN / "deepspeed"]
HOSTS = "# two names of this machine\nlocalhost slots=4\n\n127.0.0.1 slots=4\n"
BY_HAND = "-H hosts --no_ssh --master_addr 127.0.0.1 --master_port {port} --node_rank"
# All that we add is what torchrun gives: see docs/launchers.md.
TORCHRUNS = re.compile(r"TORCHELASTIC_|ROLE_|GROUP_|LOCAL_WORLD_SIZE")

CASES = {
    "one machine": ["-H /dev/null --num_gpus 2 --master_port {port} t.py --x $$ $local_rank"],
    "module": [
        "-H hosts --no_ssh --node_rank 0 --master_addr 127.0.0.1 --master_port {port} "
        "--include localhost:3,1 --module --no_local_rank t y"
    ],
    "by hand": [f"{BY_HAND} {n} -e localhost:0,1@127.0.0.1:1,2 --module t" for n in (0, 1)],
}


@pytest.fixture
def box(box):
    box.env.update(DS_ACCELERATOR="cpu", TRITON_CACHE_DIR=str(box.root / "triton"))
    return box


@pytest.fixture
def translate(tmp_path, monkeypatch):
    """What a command line comes to on a machine with four GPUs, with nothing started."""

    def visible(env):
        ids = env.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")
        return deepspeed.devices.Devices(ids, "CUDA_VISIBLE_DEVICES", "")

    def translate(line, hosts=HOSTS):
        (tmp_path / "hosts").write_text(hosts)
        return deepspeed.translate(["-H", os.devnull, *line.split(), "t.py"])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(deepspeed.devices, "visible", visible)
    for name in ("CUDA_VISIBLE_DEVICES", "DS_ACCELERATOR"):
        monkeypatch.delenv(name, raising=False)
    return translate


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_workers_see_the_same(box, case):
    box.write("hosts", HOSTS)
    chosen = ["MASTER_PORT"] * (case == "by hand")
    ours, theirs = (seen_by_workers(box, x, CASES[case], chosen) for x in (OURS, THEIRS))
    for rank, seen in ours.items():
        ours[rank] = {name: value for name, value in seen.items() if not TORCHRUNS.match(name)}
    assert len(ours) >= 2
    assert_same(ours, theirs)


@pytest.mark.slow
def test_every_option_of_deepspeeds_parser_is_taken(monkeypatch):
    from deepspeed.launcher import runner

    with monkeypatch.context() as patch:  # it hands out only what its parser has parsed
        patch.setattr(argparse.ArgumentParser, "parse_args", lambda parser, args: parser)
        parser = runner.parse_args()
    assert_takes_every_option(deepspeed.SYNTAX, parser)


def test_each_worker_gets_its_local_rank_in_a_warm_restart_too(box):
    box.install("lib", "import os; SIZE = os.environ['LOCAL_SIZE']")
    box.script("""
        import lib, helpers, os, sys
        if not helpers.attempt:
            assert helpers.rank == 0, "bad batch"
            helpers.forever()
        print(helpers.rank, lib.SIZE, os.environ.get("OMP_NUM_THREADS"), *sys.argv[1:])
    """)
    flags = "-H /dev/null --num_gpus=2 --max-restarts 1 train.py $$ -- x"
    result = box.paceline("deepspeed", *flags.split())
    expected = [f"{rank} 2 None --local_rank={rank} $$ -- x" for rank in (0, 1)]
    assert sorted(result.out.splitlines()) == expected
    assert "attempt 1: 2 workers, warm start" in result.err and "left out" not in result.err
    assert "rank 1 raised AssertionError: bad batch" in box.paceline("why").out


def test_nodes_started_by_hand_meet_at_the_first_host(box):
    box.write("hosts", "localhost slots=1\n127.0.0.1 slots=2")
    lines = [f"-H hosts --no_ssh --master_port {{port}} --node_rank {n} --module t" for n in (0, 1)]
    seen = seen_by_workers(box, OURS, lines)
    names = ("argv", "CROSS_RANK", "CROSS_SIZE", "LOCAL_SIZE", "WORLD_SIZE")
    assert [seen["0"][name] for name in names] == [["--local_rank=0"], "0", "2", "1", "3"]
    assert [seen["2"][name] for name in names] == [["--local_rank=1"], "1", "2", "2", "3"]


def test_each_ranks_log_takes_the_place_of_the_console(box):
    box.write("run", '#!/bin/sh\necho "out $1"; echo "err $1" >&2', executable=True)
    flags = "-H absent --num_gpus 2 --enable_each_rank_log logs --no_python ./run"
    result = box.paceline("deepspeed", *flags.split())
    assert "local_rank" not in result.out + result.err
    assert "--hostfile: there is no file 'absent'" in result.err
    for rank in (0, 1):
        (log,) = box.work.glob(f"logs/2*_rank{rank}.log")
        expected = [f"{stream} --local_rank={rank}" for stream in ("err", "out")]
        assert sorted(log.read_text().splitlines()) == expected


@pytest.mark.parametrize(
    ("line", "inherited", "procs", "devices", "warned"),
    [
        ("", None, 4, "0,1,2,3", False),
        ("", "2,3", 2, None, False),
        ("--num_gpus 2", "0,1,2", 2, "0,1", False),
        ("--num_gpus 2", "2,3", 2, "0,1", True),
        ("--num_gpus -1 --include localhost:3,1", None, 2, "1,3", False),
        ("--exclude localhost:1", None, 3, "0,2,3", False),
        ("-H hosts --num_nodes 1 --num_gpus 3", None, 3, "0,1,2", False),
        ("-H hosts --exclude localhost", None, 4, "0,1,2,3", False),
    ],
)
def test_the_choice_of_devices(translate, monkeypatch, line, inherited, procs, devices, warned):
    if inherited:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    call = translate(line)
    assert call.settings["procs"].value == procs and bool(call.warnings) == warned
    assert call.settings["env"].value.get("CUDA_VISIBLE_DEVICES") == devices


def test_binding_divides_the_threads_and_says_that_it_does_not_bind(translate):
    call = translate("--num_gpus 2 --bind_cores_to_rank --bind_core_list 0-4,8")
    assert call.settings["env"].value["OMP_NUM_THREADS"] == "3"
    assert "not bound" in call.warnings[0]


@pytest.mark.parametrize(
    ("line", "hosts", "said"),
    [
        ("-H hosts --venv_script x", HOSTS, "--venv_script: Paceline does not source.*--python"),
        ("-H hosts --on local", HOSTS, "--on: the hostfile names other machines"),
        ("-H hosts --on ssh --no_ssh", HOSTS, "--no_ssh: this cannot go with --on"),
        ("-H hosts", "a slots=2\nb slots=", "hosts:2: got 'b slots='. Write HOST slots=N"),
        ("-H hosts", "a slots=2\na slots=2", "hosts:2: 'a' is listed twice"),
        ("-H hosts", "# none", "hosts:1: this lists no slots"),
        ("-H hosts --no_ssh", HOSTS, "Add --node_rank N"),
        ("-H hosts --no_ssh --node_rank 2", HOSTS, "--node_rank: got '2'"),
        ("--num_nodes 2", "", "--num_nodes: there is no hostfile"),
        ("--include localhost:4", "", "--include: localhost has no slot 4"),
        ("--include localhost:0-3", "", "--include: got 'localhost:0-3'"),
        ("--include worker:0", "", "there is no host 'worker'"),
        ("--exclude localhost", "", "--exclude: this leaves no slot"),
        ("-i localhost -e localhost:0", "", "--exclude: this cannot go with --include"),
        ("-i localhost --num_gpus 1", "", "--include: this cannot go with --num_nodes"),
        ("--bind_cores_to_rank --bind_core_list 3-1", "", "--bind_core_list: got '3-1'"),
        ("--enable_each_rank_log hosts", "", "--enable_each_rank_log: .* is not a folder"),
        ("--autotuning run", "", "--autotuning: "),
        ("--save_pid", "", "--save_pid: "),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_refused(translate, line, hosts, said):
    with pytest.raises(UsageError, match=said):
        translate(line, hosts)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_zero_2_is_killed_and_goes_on_from_its_own_checkpoint(box, need):
    # On CPUs, DeepSpeed builds its shared-memory collectives at first use, with g++ and ninja.
    need(shutil.which("g++"), "g++")
    box.env.update(PATH=f"{BIN}:{box.env['PATH']}", TORCH_EXTENSIONS_DIR=str(box.root / "built"))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "optimizer": {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}},
        "zero_optimization": {"stage": 2},
    }
    box.write("zero2.json", json.dumps(config))
    box.script("""
        import argparse, os, signal
        import deepspeed, helpers, torch

        parser = argparse.ArgumentParser()
        parser.add_argument("--local_rank", type=int, default=-1)
        parser.add_argument("--folder")
        parser.add_argument("--kill", type=int)
        args = deepspeed.add_config_arguments(parser).parse_args()
        assert args.local_rank == helpers.rank
        helpers.mark(f"port-{os.environ['MASTER_PORT']}")
        deepspeed.init_distributed(dist_backend="gloo")
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Linear(32, 1))
        engine, *_ = deepspeed.initialize(args, model, model_parameters=model.parameters())
        _, state = engine.load_checkpoint(args.folder)
        first = state["step"] if state else 0
        for step in range(first, 30):
            if step == args.kill and helpers.rank == 1 and not helpers.attempt:
                os.kill(os.getpid(), signal.SIGKILL)
            torch.manual_seed(2 * step + helpers.rank)
            x = torch.randn(4, 16)
            engine.backward((engine(x) - x.sum(1, keepdim=True)).pow(2).mean())
            engine.step()
            if step == 19:
                engine.save_checkpoint(args.folder, client_state={"step": step + 1})
        print("from", first, "to", sum(x.abs().sum().item() for x in model.parameters()))
    """)

    def train(more):
        flags = "-H /dev/null --num_gpus 2 --max-restarts 1 train.py --deepspeed_config zero2.json"
        result = box.paceline("deepspeed", *flags.split(), *more.split(), timeout=600)
        return re.findall(r"(?m)^from (\d+) to (\S+)$", result.out)

    try:
        resumed = train("--folder killed --kill 25")
        (failure,) = box.json("report")["failures"]
        unbroken = train("--folder whole")
    finally:
        for mark in box.work.glob("port-*"):  # DeepSpeed never removes its buffers
            port = mark.name.removeprefix("port-")
            for buffer in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{port}_?"):
                buffer.unlink()
    assert failure["rank"] == 1 and failure["message"] == signal.SIGKILL.name
    weights = unbroken[0][1]
    assert unbroken == [("0", weights)] * 2 and resumed == [("20", weights)] * 2
