"""What a worker is given: its arguments, variables, interpreter and input."""

import json
import os
import sys
import venv
import zipapp

import pytest

from support.sandbox import BIN, ROOT

SHOW_ARGUMENTS = "import json, sys; print(json.dumps(sys.argv[1:]))"
SHOW_VARIABLES = "import json, os; print(json.dumps(dict(os.environ)))"


def variables(result, rank=0):
    return json.loads(result.lines(rank)[0])


@pytest.mark.parametrize(
    "arguments",
    [
        ["--mo", "1", "--nodes", "9", "--help", "--", "-f"],
        ["--p=a b", '{"k": "v w"}', "", "$$", "${local_rank}", "a\nb", "é\udcff"],
        ["--", "--"],
    ],
)
def test_all_after_the_script_arrives_as_typed(box, arguments):
    box.script(SHOW_ARGUMENTS)
    assert json.loads(box.run("train.py", *arguments).lines()[0]) == arguments


def test_a_program_gets_its_arguments(box):
    box.write("job.sh", '#!/bin/sh\necho "$RANK:$1:$2"\n', executable=True)
    result = box.run("--procs", 2, "--no-python", "./job.sh", "one", "two")
    assert (result.lines(0), result.lines(1)) == (["0:one:two"], ["1:one:two"])


def test_a_program_that_cannot_start_is_named(box):
    box.write("job", "#!/no/such/shell\n", executable=True)
    result = box.run("--max-restarts", 3, "--no-python", "./job", code=127)
    assert result.err.count("cannot start ./job") == 1


INTROSPECT = """
    import base, os, pickle, signal, sys
    class Own: pass
    print(sys.argv, sys.path, sorted(globals()), __name__, __file__, __package__)
    print(type(__loader__), __spec__ and __spec__.name, type(__builtins__), sys.orig_argv[1:])
    print([signal.getsignal(n) for n in (2, 10, 13, 15, 17)], signal.pthread_sigmask(0, []))
    print(pickle.dumps(Own), os.open(os.devnull, 0), sys.stdin.read(), sys.stdin.seekable())
"""


@pytest.mark.parametrize("start", [[], ["--cold"]])
@pytest.mark.parametrize("command", [["tool/train.py", "x"], ["-m", "tool.train", "x"]])
def test_the_script_sees_what_plain_python_shows_it(box, command, start):
    box.install("base")
    box.write("tool/train.py", INTROSPECT)
    plain = box.execute(sys.executable, "-u", *command, input=b"typed").out.splitlines()
    for _ in range(2):
        assert box.run(*start, *command, input=b"typed").lines() == plain
    assert box.json("status")["warm"] == (not start)


def test_a_zipapp(box):
    box.write("app/__main__.py", SHOW_ARGUMENTS)
    zipapp.create_archive(box.work / "app")
    assert box.run("app.pyz", "x").lines() == ['["x"]']


def test_a_leading_python_is_fine(box):
    box.script(SHOW_ARGUMENTS)
    assert box.run("python", "-u", "train.py", "-u").lines() == ['["-u"]']


@pytest.mark.parametrize("name", ["json", "traceback", "random"])
def test_the_users_module_hides_a_standard_one_that_we_use(box, name):
    box.install("base")
    box.write(f"{name}.py", "OWN = True")
    box.script(f"import base, {name}; print({name}.OWN)")
    assert box.run("train.py").lines() == ["True"]


@pytest.mark.slow
def test_workers_get_torchruns_variables(box):
    box.script(SHOW_VARIABLES)
    inherited = {"TORCHELASTIC_USE_AGENT_STORE": "True", "RANK": "9"}
    ours = box.run("--procs", 2, "--max-restarts", 3, "train.py", env=inherited)
    theirs = box.execute(
        *(BIN / "torchrun", "--nproc-per-node", 2, "--max-restarts", 3, "--tee", 1, "train.py"),
        env={
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "[${rank}] ",
        },
    )
    own_values = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}
    for rank in (0, 1):
        expected, got = variables(theirs, rank), variables(ours, rank)
        added = {
            name for name in expected.keys() - box.env.keys() if not name.startswith("TORCH_D")
        }
        added.discard("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
        assert len(added) > 15 and added <= got.keys()
        assert {n: got[n] for n in added - own_values} == {
            n: expected[n] for n in added - own_values
        }
    status = box.json("status")
    assert (got["PACELINE_RUN_ID"], got["PACELINE_ATTEMPT"]) == (status["id"], "0")
    assert got["PACELINE_OUTPUT_DIR"] == status["output_dir"]
    assert "PACELINE_TOKEN" not in got


@pytest.mark.parametrize(
    ("visible", "workers"),
    [("0,2", 2), ("GPU-aa,GPU-bb", 2), ("", 1), ("MIG-a,MIG-b,MIG-c", 3), ("-1", 1), ("0, 1,7", 2)],
)
def test_auto_gives_a_worker_to_each_visible_device(box, visible, workers):
    listing = "".join(f"echo 'GPU {n}: Fake (UUID: GPU-{x * 4})'\n" for n, x in enumerate("abcd"))
    listing += "".join(f"echo '  MIG 1g.5gb Device 0: (UUID: MIG-{x * 4})'\n" for x in "abc")
    box.write("bin/nvidia-smi", f"#!/bin/sh\n{listing}", executable=True)
    box.script(SHOW_VARIABLES)
    env = {"CUDA_VISIBLE_DEVICES": visible, "PATH": f"{box.work}/bin:{os.environ['PATH']}"}
    got = variables(box.run("train.py", env=env))
    assert (got["WORLD_SIZE"], got["CUDA_VISIBLE_DEVICES"]) == (str(workers), visible)


def test_auto_asks_the_driver_and_ignores_cores(box):
    box.script(SHOW_VARIABLES)
    unset = {"CUDA_VISIBLE_DEVICES": None, "PATH": str(box.work / "bin")}
    assert variables(box.run("--procs", "auto", "train.py", env=unset))["WORLD_SIZE"] == "1"
    box.write(
        "bin/nvidia-smi", "#!/bin/sh\necho GPU 0: a; echo GPU 1: b; echo GPU 2: c", None, True
    )
    assert variables(box.run("train.py", env=unset))["WORLD_SIZE"] == "3"


def test_more_workers_than_gpus_is_warned_of(box):
    box.script("")
    result = box.run("--procs", 3, "--env", "CUDA_VISIBLE_DEVICES=0,1", "train.py")
    assert "warning: 3 workers, but only 2 GPUs" in result.err
    assert "warning" not in box.run("--procs", 3, "train.py").err


@pytest.mark.parametrize(
    ("procs", "inherited", "seen"), [(2, None, "1"), (2, "3", "3"), (1, None, None)]
)
def test_threads_per_worker(box, procs, inherited, seen):
    box.script(SHOW_VARIABLES)
    result = box.run("--procs", procs, "train.py", env={"OMP_NUM_THREADS": inherited})
    assert variables(result).get("OMP_NUM_THREADS") == seen


def test_env_arrives_byte_for_byte(box):
    box.script(SHOW_VARIABLES)
    got = variables(box.run("--env", "A=64(x2)", "--env", 'B={"k": "v=$HOME"}', "train.py"))
    assert (got["A"], got["B"]) == ("64(x2)", '{"k": "v=$HOME"}')


@pytest.mark.slow
def test_a_secret_reaches_the_script_and_nothing_stored(box):
    box.install("base")
    box.script("""
        import os, sys
        os.environ["DERIVED"] = " ".join(["Bearer", os.environ["WORD"].strip()])
        import base, helpers
        word = os.environ["WORD"]
        print(word[::-1], word)
        sys.stdout.write("split " + word[:4])
        helpers.until("seen")
        print(word[4:])
        raise ValueError(word)
    """)
    env = {"WORD": "open-sesame"}
    launcher = box.start("--secret", "WORD", "train.py", env=env)
    launcher.wait_for("split ")
    box.mark("seen")
    result = launcher.finish(1)
    assert result.lines() == ["emases-nepo ***", "split ***"]
    stored = b"".join(path.read_bytes() for path in box.home.rglob("*") if path.is_file())
    dry = box.run("--dry-run", "--secret", "WORD", "train.py", env=env)
    assert b"ValueError: ***" in stored and b"DERIVED" in stored
    assert b"open-sesame" not in stored + result.stderr + dry.stdout


def test_only_local_rank_0_reads_standard_input(box):
    box.script("import sys; print(repr(sys.stdin.read()))")
    result = box.run("--procs", 2, "train.py", input=b"typed")
    assert (result.lines(0), result.lines(1)) == (["'typed'"], ["''"])


def make_venv(path):
    venv.create(path, symlinks=True)
    return next(path.glob("lib/python*/site-packages"))


def test_installed_apart_we_use_the_active_environment(box):
    tool, active = box.root / "tool", box.root / "active"
    ours = next(BIN.parent.glob("lib/python*/site-packages"))
    (make_venv(tool) / "ours.pth").write_text(f"{ROOT / 'src'}\n{ours}\n")
    (make_venv(active) / "only_here.py").write_text("")
    box.script("""
        import importlib.util, only_here, sys
        print(sys.prefix, importlib.util.find_spec("click"))
    """)
    command = (tool / "bin/python", "-m", "paceline", "run", "train.py")
    env = {"VIRTUAL_ENV": str(active)}
    assert "No module named 'only_here'" in box.execute(*command, env=env, code=1).err
    (tool / "pipx_metadata.json").write_text("{}")
    result = box.execute(*command, env=env)
    assert result.lines() == [f"{active} None"]
    assert f"the workers' Python is {active}/bin/python" in result.err


def test_setup_runs_once_before_the_workers_with_their_python(box):
    box.script("""
        import helpers
        print(open("ready").read().split())
        assert helpers.attempt == 1
    """)
    setup = "echo preparing; command -v python >> ready"
    result = box.run("--procs", 2, "--max-restarts", 1, "--setup", setup, "train.py")
    assert result.lines("setup") == ["preparing"]
    assert result.lines(1)[-1] == str([str(BIN / "python")])


def test_a_failed_setup_starts_no_worker(box):
    box.script("print('started')")
    result = box.run("--max-restarts", 2, "--setup", "echo no disk >&2; exit 3", "train.py", code=3)
    assert result.out == ""
    why = box.json("why")
    assert (why["message"], why["traceback"]) == ("--setup exited with 3", "no disk")


@pytest.mark.slow
def test_the_output_folder_outlives_attempts(box):
    box.script("""
        import helpers, os
        with open(os.environ["PACELINE_OUTPUT_DIR"] + "/attempts", "a") as file:
            file.write(os.environ["PACELINE_ATTEMPT"] + os.environ["TORCHELASTIC_RESTART_COUNT"])
        assert helpers.attempt == 2
    """)
    box.run("--max-restarts", 2, "--output-dir", "new/out", "train.py")
    assert (box.work / "new/out/attempts").read_text() == "001122"
