"""The same command lines under torchrun and `paceline torchrun`."""

import json
import os
import re
import signal
import socket

import pytest

from paceline.cli.frontends.torchrun import SYNTAX
from support.launchers import CHOSEN, assert_same, assert_takes_every_option, seen_by_workers
from support.sandbox import BIN, PACELINE

LAUNCHERS = {"theirs": [BIN / "torchrun"], "ours": [PACELINE, "torchrun"]}
AT_ITS_BEST = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}

STATIC = "--nnodes 2 --master_addr 127.0.0.1 --master_port {port} --rdzv_id job"
C10D = "--nnodes=2:2 --rdzv-backend=c10d --rdzv-endpoint=localhost:{port} --rdzv-id=job"
CASES = {
    "plain": (
        ["--nproc_per_node 2 --max_restarts=2 --role w t.py --x $$ ${{local_rank}} -- y"],
        {},
        (),
    ),
    "module": (
        ["--standalone --nproc-per-node cpu --virtual-local-rank -m t $local_rank"],
        {"CUDA_VISIBLE_DEVICES": None},
        (),
    ),
    "variables": (
        ["--max-restarts 1 t.py"],
        {"PET_NPROC_PER_NODE": "2", "PET_MAX_RESTARTS": "5", "PET_MASTER_PORT": "{port}"},
        CHOSEN[:3],
    ),
    "static": (
        [f"{STATIC} --node_rank {n} --nproc_per_node {n + 1} t.py" for n in (0, 1)],
        {},
        ("MASTER_ADDR", "TORCHELASTIC_RUN_ID"),
    ),
    "c10d": ([f"{C10D} --nproc-per-node=2 t.py"] * 2, {}, ("TORCHELASTIC_RUN_ID",)),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_workers_see_the_same(box, case):
    lines, env, configured = CASES[case]
    for name, value in {**AT_ITS_BEST, **env}.items():
        box.env.pop(name, None)
        if value is not None:
            box.env[name] = value.format(port=box.port)
    chosen = set(CHOSEN) - set(configured)
    theirs, ours = (seen_by_workers(box, x, lines, chosen) for x in LAUNCHERS.values())
    assert len(ours) >= 2
    assert_same(ours, theirs)


def test_every_option_of_torchruns_parser_is_taken():
    from torch.distributed.run import get_args_parser

    assert_takes_every_option(SYNTAX, get_args_parser())


def test_the_options_of_later_torchruns_are_taken(box):
    box.write("t.py", "print('hello')")
    flags = "--tee 1 --numa-binding node --exit-barrier-timeout 5 --log-line-prefix-template"
    env = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "loses", "TMPDIR": str(box.root)}
    result = box.paceline("torchrun", *flags.split(), "${hostname}:${rank}: ", "t.py", env=env)
    assert result.out == f"{socket.gethostname()}:0: hello\n"
    assert "--numa-binding: the workers are not bound" in result.err
    (logs,) = box.root.glob("torchelastic_*/*")
    assert logs.stat().st_mode & 0o077 == 0 and list(logs.glob("*/0/stdout.log"))
    printed = box.paceline("torchrun", "--print-completion", "zsh").out
    assert printed == box.paceline("completion", "zsh").out


@pytest.mark.slow
def test_the_console_the_log_tree_and_the_error_file_are_the_same(box):
    box.write(
        "t.py",
        """
        import helpers, sys
        from torch.distributed.elastic.multiprocessing.errors import record

        @record
        def main():
            print(f"out {helpers.rank}\\nloss {helpers.rank}")
            print(f"err {helpers.rank}", file=sys.stderr)
            helpers.mark(f"{sys.argv[1]}{helpers.rank}")
            if helpers.rank == 1:
                helpers.until(*(f"{sys.argv[1]}{rank}" for rank in range(4)))
                raise ValueError("bad batch")
            helpers.forever()

        main()
        """,
    )
    flags = "--nproc-per-node 4 -t 0:1,1:1,3:1 -r 0:2 --local-ranks-filter 0,1,2"
    found = {}
    for name, launcher in LAUNCHERS.items():
        more = ["--duplicate-stdout-filters", "loss", "--log-dir", name, "t.py", name]
        env = {"TORCHELASTIC_ERROR_FILE": f"{name}.json"}
        result = box.execute(*launcher, *flags.split(), *more, code=1, env=env)
        (tree,) = (box.work / name).iterdir()
        files = {str(p.relative_to(tree)): p.read_text() for p in tree.rglob("*") if p.is_file()}
        assert "ValueError: bad batch" in files.pop("attempt_0/1/error.json")
        error = json.loads((box.work / f"{name}.json").read_text())["message"]
        found[name] = {
            "stdout": sorted(result.out.splitlines()),
            "stderr": sorted(re.findall(r"(?m)^err \d$", result.err)),
            "files": {path: sorted(text.splitlines()) for path, text in files.items()},
            "error": (error["message"], error["errorCode"], sorted(error["extraInfo"])),
        }
    assert "[default0]:out 0" in found["ours"]["stdout"]
    assert found["ours"] == found["theirs"]


def test_the_scripts_own_flags_and_ranks_own_arguments_survive_a_warm_start(box):
    box.install("lib", "import sys; ARGUMENTS = sys.argv[1:]")
    box.write("t.py", "import lib; print(*lib.ARGUMENTS)")
    for _ in range(2):
        result = box.paceline(
            "torchrun", "--nproc-per-node=2", "t.py", "--m", "--help", "$local_rank"
        )
        assert sorted(result.out.splitlines()) == ["--m --help 0", "--m --help 1"]


def test_a_listed_signal_is_passed_on_and_then_ends_the_job(box):
    box.write("t.py", "import helpers; helpers.mark('up'); helpers.forever()")
    launcher = box.background(
        PACELINE, "torchrun", "--signals-to-handle", "SIGTERM,SIGUSR1", "t.py"
    )
    box.marked("up")
    os.kill(launcher.pid, signal.SIGUSR1)
    launcher.finish(128 + signal.SIGUSR1)


@pytest.mark.parametrize(
    ("flags", "env", "said"),
    [
        ("--rdzv-backend etcd", {}, "--rdzv-backend: 'etcd' is not supported"),
        ("", {"PET_RDZV_BACKEND": "etcd-v2"}, "PET_RDZV_BACKEND: 'etcd-v2' is not supported"),
        ("--rdzv-conf store_type=file", {}, "store_type=file is not supported"),
        ("--rdzv-conf join_timeout=soon", {}, "for join_timeout"),
        ("--numa-binding nodes", {}, "--numa-binding: 'nodes' is no binding"),
        ("--print-completion tcsh", {}, "--print-completion: 'tcsh' is no shell"),
        ("--logs-specs custom", {}, "plug-ins"),
        ("--nnodes 4:2", {}, "--nnodes: 4:2 has its minimum above"),
        ("--nnodes 2 --node-rank 2", {}, "--node-rank: got '2'"),
        ("--nproc-per-node gpu", {}, "no GPU was found"),
        ("--tee 4", {}, "Give 0 to 3"),
        ("--bogus=1", {}, "unrecognized arguments: --bogus"),
        ("--bogus 1", {}, "unrecognized arguments: --bogus"),
        ("--bogus --nnodes 1", {}, "unrecognized arguments: --bogus"),
        ("", {"PET_STANDALONE": "maybe"}, "PET_STANDALONE: got 'maybe'"),
    ],
)
def test_what_is_refused(box, flags, env, said):
    box.write("t.py", "")
    assert said in box.refused("torchrun", *flags.split(), "t.py", env=env)
