"""The package as a user gets it, outside the checkout."""

import ast
import re
import shutil
import sys
import venv

import pytest

from support.sandbox import BIN, DIGITS, ROOT


def install(box, name, *wanted):
    prefix = box.root / name
    venv.create(prefix, with_pip=True)
    pins = ("-c", ROOT / "requirements-dev.txt")
    box.execute(prefix / "bin/pip", "install", *pins, *wanted, timeout=720)  # torch is large
    shutil.copy(DIGITS, box.work)
    return prefix / "bin/paceline"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_wheel_runs_the_example(box):
    box.execute(sys.executable, "-m", "build", "--wheel", "--outdir", box.root / "dist", ROOT)
    (wheel,) = (box.root / "dist").iterdir()
    paceline = install(box, "venv", wheel, "scikit-learn", "torch")
    result = box.execute(paceline, "run", "--procs", 2, "train.py")
    assert "held-out accuracy 0.9" in result.out and "warm start" in result.err
    assert "hosts" in box.execute(paceline, "run", "--on=sagemaker-local", "--no-python", "env").out


@pytest.mark.slow
def test_installed_apart_from_a_git_url_it_runs_the_example_in_the_active_venv(box):
    paceline = install(box, "tool", f"git+file://{ROOT}")
    assert not list((box.root / "tool").glob("lib/*/site-packages/torch"))
    active = {"VIRTUAL_ENV": str(BIN.parent)}
    result = box.execute(paceline, "run", "--procs", 2, "train.py", env=active)
    assert "held-out accuracy 0.9" in result.out and "warm start" in result.err
    assert f"the workers' Python is {BIN}/python" in result.err


@pytest.mark.slow
def test_the_demo(box):
    result = box.execute(sys.executable, ROOT / "examples/demo.py", cwd=ROOT)
    step = int(re.search(r"resumed at step (\d+), from a snapshot in memory", result.out)[1])
    assert re.search(r"\[0\] step (\d+)", result.out.partition("attempt 1:")[2])[1] == str(step + 1)
    assert float(re.search(r"held-out accuracy (.*)", result.out)[1]) > 0.9
    assert result.out.count("rank 2 was killed by SIGKILL") == 2


def test_the_agent_imports_the_standard_library_alone():
    """import-linter keeps the libraries to the adapters, and typing_extensions is mypy's."""
    files = list((ROOT / "src/paceline/agent").rglob("*.py"))
    imported = set()
    for path in files:
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 9))):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    others = {"mlflow", "torch", "typing_extensions", "wandb"}
    assert "os" in imported and imported - sys.stdlib_module_names == others
