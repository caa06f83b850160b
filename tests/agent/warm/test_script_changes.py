"""A warm worker computes what a cold one would.
Each script here goes wrong under a plain fork."""

import shutil
import subprocess
import sysconfig

import pytest

from support.warm import (
    BY_RANK,
    FORKED,
    PRELOADED,
    READER,
    TRUE,
    alike,
    check,
    install_base,
    launch,
    redone,
    script,
)


def test_later_imports_are_learned_for_restarts_and_launches(box):
    box.install("late", PRELOADED + "import time; time.sleep(0.1)")
    box.write("own.py", "late = __import__('late')")
    box.script("""
        import helpers, own
        print(own.late.EARLY())
        assert helpers.attempt
    """)
    result = box.run("--max-restarts", 1, "train.py")
    assert result.lines() == ["False", "True"]
    assert "cold start: " in result.err
    assert box.run("--max-restarts", 1, "train.py").lines() == ["True", "True"]
    (profile,) = (box.home / "cache/warm").iterdir()
    assert profile.stat().st_mode & 0o077 == 0


@pytest.mark.slow
@pytest.mark.parametrize("way", ["beside", "pythonpath", "editable", "symlink"])
def test_the_users_code_is_never_preloaded(box, way):
    folder = box.work if way == "beside" else box.root / "project"
    own = box.write("own.py", PRELOADED, folder)
    if way == "pythonpath":
        box.env["PYTHONPATH"] += f":{folder}"
    elif way == "editable":
        box.install("sitecustomize", f"import sys; sys.path.append({str(folder)!r})")
    elif way == "symlink":
        (box.site / "own.py").symlink_to(own)
    script(box, "import own\nprint(own.EARLY())")
    check(box, alike("False"))


SHOW_LIB = "\nimport lib\nprint(lib.V, lib.EARLY())"


@pytest.mark.parametrize(
    "write",
    ["os.environ['MODE'] = 'fast'", "os.environ.setdefault('MODE', 'fa' + 'st')", "import sets"],
)
def test_a_variable_set_before_an_import_is_replayed(box, write):
    box.install("lib", READER)
    box.write("sets.py", "import os; os.environ.update(MODE='fast')")
    script(box, f"import os\n{write}" + SHOW_LIB)
    assert launch(box, "train.py")[1] == alike(f"fast {write != 'import sets'}")
    assert launch(box, "train.py")[1] == alike("fast True")


def test_a_replayed_variable_is_not_seen_early_nor_over_the_users_own(box):
    box.install("lib", READER)
    script(
        box,
        """
        import os
        print(os.environ.get("MODE"))
        os.environ.setdefault("MODE", "fast")
        import lib
        print(lib.V)
        """,
    )
    check(box, alike("None", "fast"))
    assert launch(box, "--env", "MODE=mine", "train.py")[1] == alike("mine", "mine")


@pytest.mark.slow
def test_changed_arguments_end_the_template_at_a_computed_write(box):
    box.install("lib", READER)
    script(box, "import os, sys\nos.environ['MODE'] = sys.argv[1]\nimport lib\nprint(lib.V)")
    check(box, alike("a"), arguments=["a"])
    assert launch(box, "train.py", "b")[1] == alike("b")


def test_an_edited_literal_is_not_replayed_from_memory(box):
    box.install("lib", READER)
    for value in ("a", "b"):
        script(
            box, f"import os\nos.environ['MODE'] = '{value}'\nimport lib\nprint(lib.V, lib.EARLY())"
        )
        assert launch(box, "train.py")[1] == alike(f"{value} True")


@pytest.mark.slow
def test_a_stale_value_has_the_attempt_redone_cold_and_is_learned_again(box):
    box.install("lib", READER)
    script(
        box,
        "import os\nos.environ['MODE'] = open('mode').read()" + SHOW_LIB,
    )
    box.write("mode", "a")
    launch(box, "train.py")
    box.write("mode", "b")
    reason, seen = redone(box, "train.py")
    assert (reason, seen) == ("lib was preloaded with another value of MODE", alike("b False"))
    assert launch(box, "train.py")[1] == alike("b False"), "it may change at every launch"
    launch(box, "train.py")
    assert launch(box, "train.py")[1] == alike("b True"), "but it has held still"


@pytest.mark.slow
def test_a_secret_is_not_remembered(box):
    box.install("lib", READER)
    script(
        box,
        """
        import os
        os.environ["HF_TOKEN"] = "literal-value"
        import lib
        os.environ["WANDB_API_KEY"] = open("key").read()
        os.environ["DATABASE"] = "pg://me:" + open("key").read() + "@host"
        import numpy
        """,
    )
    box.write("key", "computed-value")
    check(box, alike(), arguments=["argument-value"])
    assert "-value" not in next((box.home / "cache/warm").iterdir()).read_text()


NATIVE = """
    #include <Python.h>
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "native", 0, -1};
    PyMODINIT_FUNC PyInit_native(void) {
        PyObject *module = PyModule_Create(&definition);
        const char *value = getenv(VARIABLE);
        PyModule_AddStringConstant(module, "V", value ? value : "unset");
        %s
        return module;
    }
"""


@pytest.fixture
def native(box, need):
    def build(variable, code=""):
        need(shutil.which("cc"), "a C compiler")
        source = box.write("native.c", NATIVE % code, box.root)
        flags = ["-shared", "-fPIC", "-w", f"-I{sysconfig.get_path('include')}"]
        command = ["cc", *flags, f'-DVARIABLE="{variable}"', source, "-o", box.site / "native.so"]
        subprocess.run(command, check=True)

    return build


@pytest.mark.slow
@pytest.mark.parametrize("write", ["os.environ['MODE'] = rank", "os.putenv('MODE', rank)"])
def test_native_code_after_a_write_that_differs_by_rank(box, native, write):
    native("MODE")
    script(box, f"import os\nrank = os.environ['RANK']\n{write}\nimport native\nprint(native.V)")
    check(box, BY_RANK, {"native": "after MODE is set to a value that varies"})


@pytest.mark.slow
@pytest.mark.parametrize("rank", "01")
def test_variables_that_one_rank_sets_and_restores_do_not_vary(box, native, rank):
    native("MODE")
    box.install("library", PRELOADED + "from native import V")
    text = f"""
        import os
        from unittest import mock
        os.environ["MODE"] = "x"
        if os.environ["RANK"] == "{rank}":
            with mock.patch.dict(os.environ, DOWNLOADING="1"):
                pass
        import library
        print(library.V, library.EARLY())
    """
    script(box, text)
    launch(box, "train.py")
    assert launch(box, "train.py")[1] == alike("x True")


def test_any_changed_variable_counts_for_native_code(box, native):
    native("MODE")
    script(
        box,
        "import os\nif os.path.exists('flag'): os.putenv('MODE', 'x')\n"
        "import native\nprint(native.V)",
    )
    check(box, alike("unset"))
    box.mark("flag")
    assert redone(box, "train.py") == (
        "native was preloaded with another value of MODE",
        alike("x"),
    )


@pytest.mark.slow
def test_native_code_that_reads_the_rank(box, native):
    native("LOCAL_RANK")
    script(box, "import native\nprint(native.V)")
    check(box, BY_RANK, {"native": "may read the rank"})


def test_a_native_thread_that_a_fork_would_lose(box, native):
    native("MODE", "pthread_t thread; pthread_create(&thread, 0, (void *)pause, 0);")
    script(box, "import native, os\nprint(len(os.listdir(f'/proc/self/task')) > 2)")
    check(box, TRUE, {"native": "leaves a thread"})


def test_a_late_variable_that_a_lazy_submodule_reads(box):
    lazy = "import importlib\ndef __getattr__(name): return importlib.import_module('lib.' + name)"
    box.install("lib/__init__.py", lazy)
    box.install("lib/part.py", READER)
    script(
        box,
        "import lib, os\nos.environ['MODE'] = open('mode').read()\n"
        "print(lib.part.V, lib.part.EARLY())",
    )
    box.write("mode", "a")
    launch(box, "train.py")
    assert launch(box, "train.py")[1] == alike("a True")
    box.write("mode", "b")
    assert redone(box, "train.py")[1] == alike("b False")


def test_a_lazy_package_that_keeps_what_it_has_loaded(box):
    """As transformers does. The name that `user` left behind must not hide the import of `part`."""
    lazy = """
        import importlib
        def _load(name):
            return getattr(importlib.import_module("lib.part"), name)
        def __getattr__(name):
            if name != "Part":
                raise AttributeError(name)
            return globals().setdefault(name, _load(name))
        def load_user():
            importlib.import_module("lib.user")
    """
    box.install("lib/__init__.py", lazy)
    box.install("lib/part.py", "import os\nos.environ['MODE'] = 'set'\nclass Part: pass")
    box.install("lib/user.py", "from lib import Part")
    script(box, "import lib, os\nlib.Part\nprint(os.environ.get('MODE'))\nlib.load_user()")
    check(box, alike("set"))


@pytest.mark.slow
@pytest.mark.parametrize("hidden", ["lib", "dependency", "optional"])
def test_sys_path_now_finds_another_file(box, hidden):
    box.install("dependency", "V = 'installed'")
    box.install(
        "lib", "from dependency import V\ntry: from optional import V\nexcept ImportError: pass"
    )
    script(box, "import sys\nsys.path.insert(0, 'vendor')\nimport lib\nprint(lib.V)")
    check(box, alike("installed"))
    box.write(f"vendor/{hidden}.py", "V = 'vendored'")
    reason, seen = redone(box, "train.py")
    assert f"find {hidden} elsewhere" in reason and seen == alike("vendored")
    assert launch(box, "train.py")[1] == alike("vendored")


@pytest.mark.parametrize("change", ["edited", "installed", "shadowed", "data"])
def test_a_restart_sees_changed_packages(box, change):
    install_base(box)
    source = (
        "V = open(__file__ + '.txt').read()\ntry: from extra import V\nexcept ImportError: pass"
    )
    box.install("lib", source)
    box.write("lib.py.txt", "old", box.site)
    box.script(
        """
        import base, lib, helpers
        print(lib.V)
        if not helpers.attempt:
            helpers.mark("ready"); helpers.until("go"); raise ValueError
    """.rstrip(" ")
        + "        "
        + FORKED.strip()
    )
    launcher = box.start("--max-restarts", 1, "train.py")
    box.marked("ready")
    name, folder = {
        "edited": ("lib.py", box.site),
        "installed": ("extra.py", box.site),
        "shadowed": ("lib.py", box.work),
        "data": ("lib.py.txt", box.site),
    }[change]
    box.write(name, "newer" if change == "data" else "V = 'newer'", folder)
    box.mark("go")
    result = launcher.finish()
    assert result.lines() == ["old", "newer", "forked True"]
    assert "importing the libraries again" in result.err


SETTINGS = """
    import types
    SIZE, ALL, BY, NS = 1, [], {"a": 1}, types.SimpleNamespace(a=1)
    class C:
        def f(): return 1
"""
DISTURBANCES = {
    "chdir": ("os.chdir('/')", "V = os.getcwd()", "/", "changes its folder"),
    "relative": ("os.chdir('/')", "V = os.path.exists('etc')", "True", "changes its folder"),
    "entry": ("settings.BY['a'] = 2", "import settings; V = settings.BY['a']", "2", "settings"),
    "field": ("settings.NS.a = 2", "import settings; V = settings.NS.a", "2", "settings"),
    "argv": ("sys.argv.append('x')", "V = sys.argv[1:]", "['x']", "changes sys.argv"),
    "stderr": (
        "sys.stderr = io.StringIO()",
        "def f(stream=sys.stderr): return type(stream).__name__\nV = f()",
        "StringIO",
        "replaces sys.stderr",
    ),
    "patch": ("settings.SIZE = 2", "from settings import SIZE as V", "2", "changes settings"),
    "method": ("settings.C.f = int", "from settings import C; V = C.f()", "0", "changes settings"),
    "registry": (
        "_ = settings.ALL.append(1)",
        "from settings import ALL; V = len(ALL)",
        "1",
        "settings",
    ),
    "hook": (
        "sys.meta_path.insert(0, Finder)",
        "V = len(sys.meta_path) > 3",
        "True",
        "import hook",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", DISTURBANCES)
@pytest.mark.parametrize("foreseen", [True, False])
def test_what_the_script_changes_before_an_import(box, case, foreseen):
    action, source, value, reason = DISTURBANCES[case]
    box.install("settings", SETTINGS)
    box.install("lib", f"import os, sys\n{source}")
    script(
        box,
        f"""
        import io, os, settings, sys
        class Finder:
            def find_spec(*_): pass
        if os.path.exists("flag"): {action}
        import lib
        print(lib.V)
        """,
    )
    if not foreseen:
        launch(box, "train.py")
    box.mark("flag")
    if not foreseen:
        why, seen = redone(box, "train.py")
        assert reason in why and seen == alike(value)
    check(box, alike(value), {"lib": reason})


def test_a_library_that_patches_another_runs_when_the_script_says(box):
    box.install("lib", "def f(): return 'plain'")
    box.install("patcher", "import lib; lib.f = lambda: 'patched'")
    box.install("user", "from lib import f")
    script(box, "from lib import f\nimport patcher, user\nprint(f(), user.f())")
    check(box, alike("plain patched"))


@pytest.mark.slow
def test_a_patch_that_the_script_never_asks_for_is_not_made(box):
    box.install("lib", "def f(): return 'plain'")
    box.install("patcher", "import lib; lib.f = lambda: 'patched'")
    script(
        box, "import lib\ndef extend(): import patcher\nprint(lib.f())\nextend()\nprint(lib.f())"
    )
    check(box, alike("plain", "patched"))


def test_a_library_that_changes_anothers_container_is_left_out(box):
    box.install("lib", "ALL = []")
    box.install("patcher", "import lib; lib.ALL.append(1)")
    script(box, "import lib\nprint(lib.ALL)\nimport patcher\nprint(lib.ALL)")
    check(box, alike("[]", "[1]"), {"patcher": "changes lib.ALL"})


def test_a_variable_that_a_library_sets_and_the_script_takes_back(box):
    box.install("setter", "import os; os.environ['MODE'] = 'set'")
    box.install("lib", READER)
    script(box, "import os, setter\ndel os.environ['MODE']" + SHOW_LIB)
    launch(box, "train.py")
    result, seen = launch(box, "train.py")
    assert seen == alike("None True") and "redoing" not in result.err


def test_a_stub_in_sys_modules_wins(box):
    box.install("dependency", "V = 'real'")
    box.install("lib", "from dependency import V")
    script(
        box,
        """
        import os, sys, types
        if os.path.exists("flag"): sys.modules["dependency"] = types.SimpleNamespace(V="stub")
        import lib
        print(lib.V)
        """,
    )
    launch(box, "train.py")
    box.mark("flag")
    assert redone(box, "train.py")[1] == alike("stub")


@pytest.fixture
def plugin(box):
    box.install("lib", "_plugins = []\ndef register(name): _plugins.append(name)")
    box.install("plugin", "import lib; lib.register('plugin')")


@pytest.mark.slow
@pytest.mark.parametrize("condition", ["os.getenv('FAST')", "os.getenv('RANK') == '0'"])
def test_an_import_under_a_condition_is_the_workers_own(box, plugin, condition):
    script(box, f"import os, lib\nif {condition}:\n    import plugin\nprint(lib._plugins)")
    launch(box, "--env", "FAST=1", "train.py")
    check(box, [["['plugin']" if "RANK" in condition else "[]"], ["[]"]])


@pytest.mark.parametrize("condition", ["sys.argv[1:]", "os.path.exists('flag')"])
def test_an_import_that_the_script_returns_before(box, plugin, condition):
    script(
        box,
        f"""
        import os, sys
        def extend():
            if not {condition}: return
            import plugin
        extend()
        import lib
        print(lib._plugins)
        """,
    )
    box.mark("flag")
    check(box, alike("['plugin']"), arguments=["x"])
    if "argv" in condition:
        assert launch(box, "train.py")[1] == alike("[]")
    else:
        (box.work / "flag").unlink()
        assert redone(box, "train.py", "x") == ("plugin is not imported every time", alike("[]"))


def test_a_call_into_a_library_comes_before_a_later_imports(box, plugin):
    script(box, "import lib\nlib.register('mine')\nimport plugin\nprint(lib._plugins)")
    check(box, alike("['mine', 'plugin']"), {"plugin": "after the script changes lib"})


def test_a_start_method_chosen_before_an_import(box):
    box.install("lib", "import multiprocessing; V = multiprocessing.get_start_method()")
    script(
        box, "import multiprocessing as mp\nmp.set_start_method('spawn')\nimport lib\nprint(lib.V)"
    )
    check(box, alike("spawn"), {"lib": "changes multiprocessing"})


def test_a_missing_optional_module_causes_no_redo(box):
    attempt = "try: import absent\n    except ImportError: pass"
    box.install("lib", f"if True:\n    {attempt}")
    script(box, f"def main():\n    {attempt}\n    import lib\nmain()")
    check(box, alike())


def test_a_file_that_the_script_writes_and_an_import_reads(box):
    box.install("lib", f"V = open({str(box.root / 'config')!r}).read()")
    script(
        box,
        """
        import os, sys
        with open(f"{os.getpid()}", "w") as file: file.write(sys.argv[1])
        os.rename(file.name, "../config")
        import lib
        print(lib.V)
        """,
    )
    launch(box, "train.py", "one")
    assert redone(box, "train.py", "two")[1] == alike("two")
    assert launch(box, "train.py", "three")[1] == alike("three")


def test_input_is_never_lost_to_a_redo(box):
    box.install("lib", READER)
    script(box, "import os, sys\nos.environ['MODE'] = sys.stdin.read()\nimport lib\nprint(lib.V)")
    for typed in ("a", "b"):
        assert launch(box, "train.py", procs=1, input=typed.encode())[1] == [[typed]]


def test_writes_that_cancel_out_do_not_end_the_template(box):
    box.install("lib", READER)
    script(
        box,
        "import os\nold = dict(os.environ); os.environ.clear(); os.environ.update(old)" + SHOW_LIB,
    )
    launch(box, "train.py")
    assert launch(box, "train.py")[1] == alike("None True")
    assert "SANDBOX" not in next((box.home / "cache/warm").iterdir()).read_text()


@pytest.mark.parametrize(
    ("late", "value", "is_redone"),
    [
        ("from lib import Layer as Kind", "Kind.size", True),
        ("import lib\nclass Kind(lib.Layer): pass", "Kind.size", True),
        ("from lib import SIZE", "SIZE", True),
        ("import lib", "lib.SIZE", False),
    ],
)
def test_a_module_that_a_library_loads_later_sees_the_scripts_patch(box, late, value, is_redone):
    box.install("late", f"{late}\nsize = lambda: {value}")
    box.install(
        "lib", "SIZE = 1\nclass Layer: size = 1\ndef build():\n import late\n return late.size()"
    )
    script(
        box, "import lib\nlib.SIZE, lib.Layer = 2, type('L', (), {'size': 2})\nprint(lib.build())"
    )
    results = [box.run("train.py") for _ in range(3)]
    assert [result.lines()[0] for result in results] == ["2"] * 3
    assert ["redoing" in result.err for result in results] == [False, is_redone, False]
