"""An import that a fork would change is left out, and named."""

import pytest

from support.warm import (
    BY_RANK,
    PRELOADED,
    TRUE,
    alike,
    check,
    launch,
    script,
)

UNSAFE = {
    "by-name": ("V = [os.environ.get('RANK')]", "lib.V[0]", BY_RANK, "reads RANK"),
    "getenv": ("V = [os.getenv('LOCAL_RANK')]", "lib.V[0]", BY_RANK, "reads LOCAL_RANK"),
    "attempt": ("V = [os.getenv('PACELINE_ATTEMPT')]", "lib.V[0]", alike("0"), "PACELINE_ATTEMPT"),
    "membership": ("V = 'MASTER_PORT' in os.environ", "lib.V", TRUE, "reads MASTER_PORT"),
    "bytes": ("V = int(os.environb[b'RANK'])", "lib.V", BY_RANK, "reads RANK"),
    "copy": ("V = os.environ.copy()", "lib.V['RANK']", BY_RANK, "copy of the environment"),
    "dict": ("V = {**os.environ}", "lib.V['RANK']", BY_RANK, "copy of the environment"),
    "passing-copy": ("V = int(dict(os.environ)['RANK'])", "lib.V", BY_RANK, "reads RANK"),
    "proc": (
        "V = b'\\0RANK=1' in open('/proc/self/environ', 'rb').read()",
        "lib.V",
        [["False"], ["True"]],
        "/proc/self/environ",
    ),
    "getpid": ("from os import getpid; V = getpid()", "lib.V == os.getpid()", TRUE, "getpid"),
    "thread": (
        "T = threading.Thread(target=time.sleep, args=[999], daemon=True); T.start()",
        "lib.T.is_alive()",
        TRUE,
        "leaves a thread",
    ),
    "file": ("F = open(__file__, 'rb', 0)", "lib.F.read(6)", alike("b'import'"), "leaves open"),
    "child": (
        "P = os.posix_spawn('/bin/true', ['true'], {})",
        "os.waitpid(lib.P, 0)[1]",
        alike("0"),
        "leaves a process",
    ),
    "shared-memory": (
        "import mmap; M = mmap.mmap(-1, 1)\ndef add(): M[0] += 1; return M[0]",
        "lib.add()",
        alike("1"),
        "shared memory",
    ),
    "seeds": ("random.seed(1)", "int(random.random() * 1000)", alike("134"), "seeds random"),
    "signal": (
        "signal.signal(signal.SIGUSR1, print)",
        "signal.getsignal(signal.SIGUSR1) is print",
        TRUE,
        "signal handler",
    ),
    "chdir": ("os.chdir('/')", "os.getcwd()", alike("/"), "changes the folder"),
    "input": ("import sys; V = sys.stdin.isatty()", "lib.V", alike("False"), "standard input"),
    "timer": ("signal.alarm(999)", "signal.alarm(0) > 0", TRUE, "timer"),
    "root-logger": ("import logging; logging.basicConfig()", "True", TRUE, "root logger"),
    "own-module": ("from helpers import rank", "lib.rank", BY_RANK, "your own module helpers"),
    "half-way": (
        "import base; base.half = 1; V = 1 // (base.IMPORTER == os.readlink('/proc/self') "
        "and b'template' in open('/proc/self/cmdline', 'rb').read()).__xor__(1)",
        "lib.V",
        alike("1"),
        "fails to import here (ZeroDivisionError)",
    ),
    "exits": (
        "if b'template' in open('/proc/self/cmdline', 'rb').read(): os._exit(1)",
        "True",
        TRUE,
        "ends or blocks the process",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", UNSAFE)
def test_an_offender_is_left_out_and_named(box, case):
    source, expression, expected, reason = UNSAFE[case]
    box.install("lib", f"import os, random, signal, threading, time\n{source}")
    script(box, f"import os, random, signal, lib\nprint({expression})")
    check(box, expected, {"lib": reason})


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import random; V = random.random()", "draws from"),
        ("import uuid; V = uuid.uuid4()", "random value"),
        ("import random; V = random.Random().random()", "random value"),
        ("import numpy; V = numpy.random.default_rng().random()", "random value"),
        ("import numpy; V = numpy.random.rand()", "draws from or seeds numpy"),
        ("import tempfile; V = tempfile.mkdtemp(dir='..')", "temporary"),
    ],
)
def test_ranks_do_not_share_what_an_import_draws(box, source, reason):
    box.install("lib", source)
    script(box, "import lib\nprint(lib.V)")
    _, seen = launch(box, "train.py")
    assert seen[0] != seen[1]
    assert reason in box.json("status")["left_out"]["lib"]
    assert len(list(box.root.glob("tmp*"))) == (2 if reason == "temporary" else 0)


@pytest.mark.parametrize(
    "source",
    [
        "V = {k: v for k, v in os.environ.items() if k.startswith('LIB_')}",
        "V = os.getpid(); os.register_at_fork(after_in_child=int)",
        "with open(__file__) as file: V = file.read()",
        "import threading; T = threading.Thread(); T.start(); T.join()",
        "import tempfile\nwith tempfile.TemporaryDirectory(): pass",
        "try: import not_installed\nexcept ImportError: pass",
        "import subprocess; subprocess.run('true')",
        "V = os.environ['LOCAL_WORLD_SIZE']",
    ],
)
def test_these_do_not_offend(box, source):
    box.install("lib", PRELOADED + source)
    script(box, "import lib\nprint(lib.EARLY())")
    assert launch(box, "train.py")[1] == TRUE


def test_openblas_threads_do_not_offend_and_work_after_the_fork(box):
    script(box, "import numpy\nprint((numpy.ones((600, 600)) @ numpy.ones((600, 600))).sum())")
    _, seen = launch(box, "--env", "OMP_NUM_THREADS=2", "train.py")
    assert seen == alike("216000000.0") and box.json("status")["left_out"] == {}


def test_an_offenders_submodules_and_importers_go_and_the_rest_stays(box):
    box.install("innocent", PRELOADED)
    box.install("bad/__init__.py", "import innocent, os; RANK = os.getenv('RANK')")
    box.install("bad/part.py", PRELOADED)
    box.install("importer", PRELOADED + "from bad import RANK")
    box.install("later", PRELOADED)
    script(
        box,
        """
        import bad.part, importer, later, innocent
        print(importer.RANK, [m.EARLY() for m in (bad.part, importer, later, innocent)])
        """,
    )
    expected = [[f"{rank} [False, False, True, True]"] for rank in (0, 1)]
    for _ in range(2):
        assert launch(box, "train.py")[1] == expected


def test_an_offender_deep_in_a_large_package(box):
    box.install("big/__init__.py", PRELOADED)
    for number in range(60):
        box.install(f"big/m{number}.py", PRELOADED + ("F = open(__file__)" if number == 50 else ""))
    box.install("big/all.py", "from . import " + ", ".join(f"m{n}" for n in range(60)))
    script(box, "import big.all\nprint(big.m49.EARLY(), big.m50.EARLY(), big.m51.EARLY())")
    assert launch(box, "train.py")[1] == alike("True False True")


def test_with_nothing_else_to_preload_the_start_is_cold_and_says_why(box):
    box.install("lib", "import os; os.getenv('RANK')")
    box.script("import lib")
    assert "cold start: lib reads RANK at import" in box.run("train.py").err
