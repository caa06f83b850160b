"""CUDA does not survive a fork, so no template may start it. Stand-ins take the driver's place."""

import shutil
import subprocess

import pytest

from support.sandbox import ROOT
from support.warm import PRELOADED, alike, check, launch, redone, script

COUNTING_TORCH = """
    import ctypes, os
    def _cuda_getDeviceCount():
        assert ctypes.CDLL(os.environ["DRIVER"]).cuInit(0) == 0
        with open(os.environ["SANDBOX"] + "/gpus") as file:
            return int(file.read())
"""


@pytest.fixture
def driver(box, need):
    need(shutil.which("cc"), "a C compiler")
    library = box.root / "libcuda.so"
    source = ROOT / "tests/fixtures/fake_libcuda.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    box.env["DRIVER"] = str(library)


def test_a_first_launch_finds_every_import_that_starts_the_driver(box, driver):
    names = [f"kernels{number}" for number in range(7)]
    for name in names:
        box.install(name, "import ctypes, os\nSTATUS = ctypes.CDLL(os.environ['DRIVER']).cuInit(0)")
    script(box, f"import {', '.join(names)}\nprint({' + '.join(f'{x}.STATUS' for x in names)})")
    check(box, alike("0"), dict.fromkeys(names, "starts CUDA"))


@pytest.fixture
def counting(box, driver):
    box.install("torch/__init__.py", "from . import _C")
    box.install("torch/_C.py", COUNTING_TORCH)
    box.install("lib", PRELOADED + "import torch\nGPUS = torch._C._cuda_getDeviceCount()")
    script(box, "import lib\nprint(lib.GPUS, lib.EARLY())")
    box.write("gpus", "8", box.root)


def test_an_import_that_only_counts_the_gpus_is_preloaded(box, counting):
    assert launch(box, "train.py")[1] == alike("8 True")


def test_a_gpu_that_is_lost_later_is_not_counted(box, counting):
    box.script("""
        import lib, helpers
        print(lib.GPUS)
        if not helpers.attempt:
            with open("../gpus", "w") as file:
                file.write("7")
            raise ValueError
    """)
    result = box.run("--max-restarts", 1, "train.py")
    assert result.lines() == ["8", "7"] and "another number of GPUs" in result.err


def test_a_start_of_cuda_that_nobody_saw_rules_out_a_fork(box):
    box.install("torch/__init__.py", "from . import cuda, version")
    box.install("torch/version.py", "cuda = '13.0'")
    box.install("torch/cuda.py", PRELOADED + "_is_in_bad_fork = EARLY")
    script(box, "import torch")
    launch(box, "train.py", forked=False)
    assert "initialised CUDA" in box.json("status")["cold_reason"]


def test_a_warm_worker_whose_device_fails_is_redone_cold(box):
    script(
        box,
        """
        import os
        if base.IMPORTER != str(os.getpid()):
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        """,
    )
    assert "Cannot re-initialize CUDA" in redone(box, "train.py")[0]
