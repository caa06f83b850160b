"""A forked worker is an ordinary process, and the template may fail."""

import contextlib
import glob
import json
import os
import shutil
import signal
import sys
import textwrap
import time

import psutil
import pytest

from support.sandbox import is_alive, wait_for
from support.warm import (
    BY_RANK,
    PRELOADED,
    alike,
    check,
    launch,
    script,
)


def test_what_an_import_sees_of_and_leaves_in_the_interpreter(box):
    box.install(
        "lib",
        """
        import __main__, sys, tempfile
        MAIN, INPUT = __main__.__file__, sys.stdin
        sys.setrecursionlimit(5000)
        tempfile.gettempdir()
        """,
    )
    script(
        box,
        """
        import os, sys, tempfile
        print(sys.getrecursionlimit(), tempfile.tempdir)
        sys.setrecursionlimit(2000)
        import lib
        print(sys.getrecursionlimit(), lib.MAIN == __file__, lib.INPUT is sys.stdin)
        """,
    )
    check(box, alike("1000 None", "5000 True True"))


@pytest.mark.slow
def test_an_imports_effects_come_when_the_script_imports(box):
    box.install(
        "lib",
        PRELOADED
        + textwrap.dedent("""
            import atexit, sys, warnings
            print("banner")
            os.environ["FROM_LIB"] = "1"
            sys.path.append("/from/lib")
            warnings.warn("old api")
            warnings.filterwarnings("ignore", "noise")
            atexit.register(lambda: print("lib's handler", file=sys.stderr))
        """),
    )
    script(
        box,
        """
        import atexit, os, sys, warnings
        def look():
            print("lib" in sys.modules, os.getenv("FROM_LIB"), "/from/lib" in sys.path)
        look()
        atexit.register(lambda: print("script's handler", file=sys.stderr))
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: print("warned:", message)
        import lib
        warnings.warn("noise")
        look()
        print(lib.EARLY() == (base.IMPORTER != str(os.getpid())) or "not yet")
        """,
    )
    launch(box, "train.py")
    check(box, alike("False None False", "banner", "warned: old api", "True 1 True", "True"))
    handlers = [line for line in box.paceline("logs").lines(1) if line.endswith("handler")]
    assert handlers == ["lib's handler", "script's handler"]


def test_rich_is_preloaded_and_still_advances_a_seeded_generator(box):
    script(box, "import random\nrandom.seed(0)\nimport rich.style\nprint(random.random())")
    plain = box.execute(sys.executable, "train.py").out.splitlines()[0]
    check(box, alike(plain))


def test_modules_are_taken_apart_at_exit_in_a_cold_starts_order(box):
    box.install("needed")
    box.install("needing", "import needed")
    box.script("import needing, sys; print([x for x in sys.modules if x.startswith('need')])")
    assert box.run("train.py").lines() == ["['needed', 'needing']"] and box.json("status")["warm"]


@pytest.mark.slow
def test_a_seed_set_before_jax_is_imported_gives_a_cold_starts_numbers(box):
    box.script("import numpy\nnumpy.random.seed(1)\nimport jax\nprint(numpy.random.rand())")
    cold = box.run("--cold", "train.py").lines()
    assert box.run("train.py").lines() == box.run("train.py").lines() == cold
    assert box.json("status")["warm"]


@pytest.mark.slow
def test_a_worker_is_an_ordinary_process(box):
    box.install("lib", "from os import getpid\nfrom io import open\nclass Holder: pass")
    script(
        box,
        """
        import gc, lib, multiprocessing, os, threading

        def square(x):
            return x * x

        class Noisy:
            def __del__(self, write=os.write):
                write(2, b"finalised\\n")

        if __name__ != "__main__":
            print = int = lambda *_: None
        else:
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.map(square, [3]))
            lib.Holder.kept = Noisy()
            threading.Timer(0.1, os.write, [2, b"joined\\n"]).start()
            rank = f"\\0RANK={os.environ['RANK']}\\0"
            print(rank in open("/proc/self/environ").read(), "PACELINE_TEMPLATE" in os.environ)
            print(open("/proc/self/cmdline").read().endswith("train.py\\0"))
            print(os.getsid(0) == os.getpid() == threading.main_thread().native_id, gc.isenabled())
            print("agent" in open(f"/proc/{os.getppid()}/cmdline").read().split("\\0"))
            print(lib.getpid, lib.open is open, type(open).__name__)
        """,
    )
    last = "<built-in function getpid> True builtin_function_or_method"
    check(box, alike("[9]", "[9]", "True False", "True", "True True", "True", last))
    assert box.paceline("logs").lines(1)[-2:] == ["joined", "finalised"]


@pytest.mark.parametrize("victim", ["template", "spare worker"])
def test_the_template_or_a_spare_is_killed(box, victim):
    script(box, "import helpers\nhelpers.until('go')\nassert helpers.attempt")
    launcher = box.start("--max-restarts", 1, "train.py")

    def kill_one():
        with contextlib.suppress(psutil.NoSuchProcess):  # a better template may replace them
            titled = {"".join(process.cmdline()[:1]): process for process in box.processes()}
            if {"paceline: spare worker", "paceline: template"} <= titled.keys():
                titled[f"paceline: {victim}"].kill()
                return True
        return False

    wait_for(kill_one)
    box.mark("go")
    assert launcher.finish().lines() == ["forked True"]


@pytest.mark.parametrize("content", ["", "{", "[]", '{"format": 1}', "steps"])
def test_a_damaged_cache_means_a_first_launch(box, content):
    script(box, "")
    launch(box, "train.py")
    (profile,) = (box.home / "cache/warm").iterdir()
    if content == "steps":
        content = json.dumps({**json.loads(profile.read_text()), "steps": [{"module": 3}]})
    profile.write_text(content)
    launch(box, "train.py")


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.9", "3.13"])
def test_the_oldest_and_a_new_python_as_the_workers(box, version):
    of_pyenv = glob.glob(os.path.expanduser(f"~/.pyenv/versions/{version}.*/bin"))
    python = shutil.which(f"python{version}", path=os.pathsep.join([*of_pyenv, "/usr/bin"]))
    if not python:
        pytest.skip(f"no Python {version}")
    box.install("lib", "import os; V = os.getenv('RANK')")
    script(box, "import lib, helpers\nassert helpers.attempt\nprint(lib.V)")
    for _ in range(2):
        assert launch(box, "--python", python, "--max-restarts", 1, "train.py")[1] == BY_RANK


@pytest.mark.slow
def test_a_template_that_would_save_little_is_built_only_after_a_while(box):
    box.install("large", "import time; time.sleep(2)")
    box.install("late", PRELOADED + "import time; time.sleep(0.4)")
    box.script("""
        import large, helpers
        print("early", __import__("late").EARLY())
        helpers.mark("up")
        helpers.forever()
    """)
    launcher = box.start("train.py")
    box.marked("up")
    first, began = find(box, "template"), time.monotonic()
    wait_for(lambda: not is_alive(first.pid), "a better template to take its place")
    assert time.monotonic() - began > 6  # one that is begun at once is ready after 4 s
    box.paceline("restart")
    launcher.wait_for("early True")
    box.paceline("stop", launcher.run_id)
    launcher.finish(143)


def find(box, title):
    for process in box.processes():
        with contextlib.suppress(psutil.Error):
            if process.cmdline()[:1] == [f"paceline: {title}"]:
                return process
    return None


def test_a_template_that_is_killed_while_it_imports_blames_no_module(box):
    wait = "while open('/proc/self/cmdline').read(9) == 'paceline:' and os.path.exists(HOLD):"
    marks = f"HOLD, SEEN = {str(box.work / 'hold')!r}, {str(box.work / 'seen')!r}"
    box.install("slow", f"{PRELOADED}{marks}\n{wait}\n    os.makedirs(SEEN, exist_ok=True)")
    script(box, "import slow\nprint(slow.EARLY())")
    box.mark("hold")
    launcher = box.start("train.py")
    wait_for((box.work / "seen").exists)
    find(box, "template").kill()
    (box.work / "hold").unlink()
    assert launcher.finish().lines() == ["True", "forked True"]
    assert box.json("status")["left_out"] == {}


def test_a_stopped_template_holds_up_no_restart(box):
    script(box, "import helpers\nhelpers.until('go')\nassert helpers.attempt")
    launcher = box.start("--max-restarts", 1, "train.py")
    wait_for(lambda: find(box, "spare worker"))
    find(box, "template").send_signal(signal.SIGSTOP)
    box.mark("go")
    result = launcher.finish()
    assert result.lines() == ["forked True"] and "outlived" not in result.err


def test_a_stop_does_not_wait_for_a_template_that_cannot_answer(box):
    gate = str(box.work / "gate")
    stall = f"lambda: os.path.exists({gate!r}) and time.sleep(999)"
    box.install("lib", f"import os, time\nos.register_at_fork(before={stall})")
    script(box, "import lib")
    box.mark("gate")
    launcher = box.start("train.py")
    wait_for(lambda: list(box.home.glob("runs/*")) and box.json("status")["attempts"])
    box.paceline("stop", launcher.run_id, timeout=50)
    assert "outlived" not in launcher.finish(143).err
