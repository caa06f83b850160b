"""Scripts laid out as people write them are warm from their first launch on, or say why not."""

import re
import venv

import pytest

from support.warm import (
    BY_RANK,
    FORKED,
    PRELOADED,
    READER,
    alike,
    check,
    install_base,
    launch,
    script,
)

SHOW = "\nprint(lib.V, lib.EARLY())"
ROOT = "os.path.dirname(os.path.abspath(__file__))"

# Each script, and the value of MODE that `lib` must see.
LAYOUTS = {
    "clock": ("import time\nborn = time.time()\nimport lib", None),
    "logging": (
        "import logging, sys, warnings\n"
        "logging.basicConfig(level=logging.INFO, handlers=[logging.StreamHandler(sys.stderr)])\n"
        "logging.getLogger('lib').setLevel(logging.ERROR)\n"
        "warnings.filterwarnings('ignore')\nimport lib",
        None,
    ),
    "arguments": (
        "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--lr')\n"
        "args = parser.parse_args()\nif args.lr: print(args.lr)\nimport lib",
        None,
    ),
    "own-package": ("from project.models import lib", None),
    "own-setting": ("import settings\nimport lib", "set"),
    "own-function": ("from settings import choose\nchoose()\nimport lib", "chosen"),
    "path": (
        f"import os, sys\nsys.path.insert(0, os.path.join({ROOT}, 'src'))\nfrom inner import lib",
        None,
    ),
    "pathlib": (
        "import sys\nfrom pathlib import Path\nSRC = Path(__file__).resolve().parents[0] / 'src'\n"
        "if str(SRC) not in sys.path:\n    sys.path.append(str(SRC))\nfrom inner import lib",
        None,
    ),
    "default": (
        "import os\nif 'MODE' not in os.environ: os.environ['MODE'] = 'a'\nimport lib",
        "a",
    ),
    "optional": ("try:\n    import absent as lib\nexcept ImportError:\n    import lib", None),
    "quietly": ("import warnings\nwith warnings.catch_warnings():\n    import lib", None),
    "in-main": (
        "def main():\n    import lib\n    return lib\nif __name__ == '__main__':\n    lib = main()",
        None,
    ),
    "other-library": ("import other\nother.use('Agg')\nimport lib", None),
}


@pytest.fixture(autouse=True)
def project(box):
    box.install("lib", READER)
    box.install("other", "def use(name): pass")
    box.write("project/__init__.py", "")
    box.write("project/models/__init__.py", "from ..layers import lib")
    box.write("project/layers.py", "import lib\nclass Layer: pass")
    box.write("src/inner.py", "import lib")
    box.write(
        "settings.py",
        "import os\nos.environ['MODE'] = 'set'\ndef choose(): os.environ['MODE'] = 'chosen'",
    )


@pytest.mark.parametrize("case", LAYOUTS)
def test_a_first_launch_preloads_what_the_script_will_import(box, case):
    text, value = LAYOUTS[case]
    script(box, text + SHOW)
    result, seen = launch(box, "train.py", procs=1)
    assert seen == [[f"{value} True"]] and "redoing" not in result.err


def test_a_module_run_with_m_is_foreseen_too(box):
    install_base(box)
    box.write("project/train.py", "import base\nfrom .layers import lib" + SHOW + FORKED)
    assert launch(box, "-m", "project.train", procs=1)[1] == [["None True"]]


def test_imports_in_a_function_stay_preloaded_when_the_arguments_change(box):
    script(box, LAYOUTS["in-main"][0] + SHOW)
    for argument in ("a", "b"):
        assert launch(box, "train.py", argument, procs=1)[1] == [["None True"]]


def test_a_first_launch_says_where_it_stopped_looking(box):
    script(box, "import os, sys\nos.environ['MODE'] = sys.argv[1]\nimport lib" + SHOW)
    result, seen = launch(box, "train.py", "a", procs=1)
    assert seen == [["a False"]]
    assert "found as it runs, since line 3 of train.py may affect the imports" in result.err


def test_a_slow_import_under_a_condition_is_told_of_once_it_is_known(box):
    box.install("slow", "import time; time.sleep(0.6)")
    script(box, "import sys\nif sys.argv:\n    import slow")
    told = (
        r"slow is left out, since it is imported under an `if`, at line 4 of train.py\. That costs "
        r"\d+\.\d s at each restart\. To fix it, import slow at the top of the script\."
    )
    assert re.search(f"restarts will be slow: {told}", launch(box, "train.py")[0].err)
    later = launch(box, "train.py")[0].err
    assert re.search(f"preloaded; {told}", later) and "restarts will be slow" not in later


def test_a_framework_that_is_left_out_in_a_first_launch_is_told_of_at_once(box):
    box.install("torch", "import part")
    box.install("part", "import os, time; time.sleep(0.1); os.getpid()")
    script(box, "import torch")
    assert re.search(
        r"slow warm start; torch is left out, since part calls getpid at import\. "
        r"That costs (?!0\.0)\d+\.\d s at each restart\.\n",
        launch(box, "train.py")[0].err,
    )


RANK_ZERO = """
    def rank():
        for name in ("NO_SUCH_RANK", "RANK"):
            value = os.environ.get(name)
            if value is not None:
                return int(value)
        return None
    def only(): pass
    only.rank = getattr(only, "rank", rank() or 0)
    V = lambda: only.rank
""".replace("\n    ", "\n")


@pytest.mark.parametrize(
    "source",
    [
        "R = int(os.environ.get('RANK', -1))\nV = lambda: R",
        "R: str = os.environ[\n'LOCAL_RANK'\n]\nV = lambda: R",
        RANK_ZERO,
        RANK_ZERO + "only.rank = getattr(only, 'rank', int(os.getenv('WORLD_SIZE')))",
    ],
)
def test_a_library_that_only_notes_its_rank_is_preloaded(box, source):
    box.install("lib", PRELOADED + source)
    script(box, "import lib\nprint(lib.V(), lib.EARLY())")
    assert launch(box, "train.py")[1] == [["0 True"], ["1 True"]]


@pytest.mark.parametrize(
    "source",
    [
        "R = int(os.getenv('RANK'))\nV = 1 if R else 0",
        "R = int(os.getenv('RANK'))\nV = R",
        "R = int(os.getenv('RANK'))\ndef f(r=R): return r\nV = property(f).fget()",
        "R = int(os.getenv('RANK'))\nV = f'{R}'",
        "R = int(os.getenv('RANK')); V = R",
        "R = os.getenv('RANK') == '1'\nV = int(R is True)",
        "N = 0\nV = int(os.getenv('RANK')) + N\nN = 5",
        "def f():\n    global V\n    V = os.getenv('RANK')\n    return 0\nR = f()",
        "L = []\ndef f():\n    L.append(os.getenv('RANK'))\n    return 0\nR = f()\nV = L[0]",
        "import functools\n@functools.cache\ndef f(): return os.getenv('RANK')\nV = f()",
    ],
)
def test_a_library_that_uses_its_rank_at_import_is_left_out(box, source):
    box.install("lib", f"import os\n{source}")
    script(box, "import lib\nprint(lib.V)")
    assert launch(box, "train.py")[1] == BY_RANK
    assert box.json("status")["left_out"] == {"lib": "reads RANK at import"}


def large_package(box, source=""):
    box.write("big/__init__.py", "import lib\nfrom .part import *")
    box.install("marker", f"def make():\n    {PRELOADED}    return EARLY")
    box.write("big/part.py", f"import marker, os\nEARLY = marker.make()\n{source}")
    box.write("big/padding.py", "#" * 1_000_000)


def test_a_large_package_of_the_users_is_preloaded_until_it_is_edited(box):
    large_package(box, "V = 'old'")
    script(
        box,
        """
        import big, helpers
        print(big.V, big.EARLY())
        if not helpers.attempt:
            helpers.mark("ready"); helpers.until("go"); raise ValueError
        """,
    )
    launcher = box.start("--max-restarts", 1, "train.py")
    box.marked("ready")
    large_package(box, "V = 'edited'")
    box.mark("go")
    assert launcher.finish().lines()[:2] == ["old True", "edited False"]
    assert box.run("--max-restarts", 1, "train.py").lines()[:2] == ["edited True"] * 2


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import time; V = time.time()", "reads the clock"),
        ("from datetime import datetime; V = datetime.now()", "reads the clock"),
        ("os.makedirs('out', exist_ok=True)", "changes files"),
        ("open('log', 'a').close()", "changes files"),
        ("import subprocess; subprocess.run('true')", "runs a program"),
        ("import logging; logging.getLogger('big').info('hello')", "writes to a log"),
        ("import settings", "imports your own module settings"),
    ],
)
def test_what_each_attempt_must_do_for_itself_keeps_a_users_package_out(box, source, reason):
    large_package(box, source)
    script(box, "import big\nprint(big.EARLY(), big.lib.EARLY())")
    assert launch(box, "train.py", procs=1)[1] == [["False True"]]
    assert reason in box.json("status")["left_out"]["big.part"]


@pytest.mark.slow
def test_a_users_package_gets_another_chance_once_it_is_mended(box):
    large_package(box, "import time; V = time.time()")
    script(box, "import big\nprint(big.EARLY())")
    check(box, alike("False"), {"big.part": "reads the clock"})
    large_package(box, "import time")
    assert launch(box, "train.py")[1] == alike("True")


def test_a_users_package_that_looked_at_a_folder_stays_when_the_folder_fills(box):
    large_package(box, "V = os.path.realpath(os.getcwd())")
    script(
        box, "import big, helpers\nprint(big.EARLY())\nhelpers.mark('x')\nassert helpers.attempt"
    )
    assert box.run("--max-restarts", 1, "train.py").lines()[:2] == ["True", "True"]


@pytest.mark.parametrize("look", ["os.path.exists('checkpoint')", "'checkpoint' in os.listdir()"])
def test_a_users_package_that_looks_for_a_file_sees_it_in_a_restart(box, look):
    large_package(box, f"V = {look}")
    script(box, "import big, helpers\nprint(big.V)\nhelpers.mark('checkpoint')\nassert big.V")
    assert box.run("--max-restarts", 1, "train.py").lines()[:2] == ["False", "True"]


@pytest.mark.slow
@pytest.mark.parametrize("before", ["import settings", "import other; _ = other.use('x')"])
def test_a_users_package_is_preloaded_only_before_anything_else_has_run(box, before):
    large_package(box)
    script(box, f"{before}\nimport big\nprint(big.EARLY())")
    check(box, alike("False"))


def test_a_first_launch_sees_past_paceline_train_where_paceline_is_not_installed(box):
    venv.create(box.root / "bare")
    box.install("library")
    box.script("from paceline.train import metric\nimport library")
    result = box.run("--python", box.root / "bare/bin/python", "train.py")
    assert "warm start" in result.err and "found as it runs" not in result.err
