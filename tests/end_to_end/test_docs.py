"""The manual's commands run, its links lead somewhere, and what it quotes is in the code.

A job for a platform is checked with --dry-run, as is one that needs a model hub. `make` and `pip`
are only asked whether they know the target or the extra: CI and test_install.py run those.
"""

import ast
import re
import shutil

import pytest
import tomllib

import reference
from support.sandbox import BIN, ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("examples/**/*.md")),
]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
TRAIN = """
    import os, time
    from paceline.train import metric
    for _ in range(3):
        metric(accuracy=0.9, loss=0.1)
        time.sleep(0.1)
    if "DETACHED" in os.environ:
        time.sleep(60)
"""


def name(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line.partition("  #")[0].strip() for line in lines if line and line[0] != "#"]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=name)
def test_a_pages_commands_run(box, page):
    box.script(TRAIN)
    box.write("solver", "#!/bin/sh", executable=True)
    own = [text for text in blocks(page, "yaml") if text.startswith("command:")]
    box.write("job.yaml", own[0] if own else "command: train.py")
    box.write("paceline.toml", blocks(ROOT / "docs/job-files.md", "toml")[0])
    shutil.copytree(ROOT / "examples", box.work / "examples")
    box.env.update(PATH=f"{BIN}:{box.env['PATH']}", HF_TOKEN="generated", HOME=str(box.root))
    for line in commands(page):
        first, second, *_ = line.split()
        if first == "make":
            box.execute("make", "--dry-run", second, cwd=ROOT)
        elif first == "pip":
            assert re.fullmatch(rf"pip install (\.|'\.\[({'|'.join(EXTRAS)})\]')", line)
        elif first == "export":
            assert "://" not in second, "no test may post to a real address"
            box.env.update([second.split("=")])
        elif "first-host:29400" in line:
            here = line.replace("first-host:29400", f"127.0.0.1:{box.port}").replace(" /", " ")
            for node in [box.background("sh", "-c", here) for _ in range(2)]:
                node.finish()
        else:
            if re.search("--on |--pretrained", line):
                line = re.sub("paceline (run|doctor)", "paceline run --dry-run", line)
                line = line.replace(" --all-reduce", " train.py")
            if "-f examples/" in line:  # minutes of training, which test_check.py does once
                line = re.sub("paceline (run|check)", "paceline run --dry-run", line)
            env = {"DETACHED": "1"} if "--detach" in line else {}
            box.execute("bash", "-ec", line, env=env, timeout=600)
    for run in box.json("ls"):
        box.paceline("rm", "--force", run["id"])


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_a_pages_links_lead_somewhere_and_its_python_parses(page):
    for text in blocks(page, "python"):
        ast.parse(text)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text())
            anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]
            assert anchor in anchors, target


def test_the_readme_names_every_page_and_the_architecture_every_package():
    readme, layout = ((ROOT / x).read_text() for x in ("README.md", "docs/architecture.md"))
    assert all(name(page) in readme for page in ROOT.glob("docs/*.md"))
    source = ROOT / "src/paceline"
    packages = {f"{x.parent.relative_to(source)}/" for x in source.glob("*/**/__init__.py")}
    assert packages == set(re.findall(r"`([a-z_/]+/)`", layout.partition("## Processes")[0]))


def test_the_sites_navigation_has_every_page_and_no_other():
    """Zensical checks neither."""
    listed = re.findall(r"(?m)^ +- (?:.*: )?(\S+\.md)$", (ROOT / "mkdocs.yml").read_text())
    assert sorted(listed) == sorted(name(x) for x in PAGES if not x.match("examples/*/*.md"))


def test_the_reference_is_what_the_code_gives():
    assert (ROOT / "docs/reference.md").read_text() == reference.page(), "run: make reference"


def test_each_message_under_troubleshooting_is_one_of_ours():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "src").rglob("*.py"))
    constants = (x for tree in trees for x in ast.walk(tree) if isinstance(x, ast.Constant))
    ours = "\n".join(str(constant.value) for constant in constants)
    messages = re.findall(r"(?m)^### `(.*)`$", (ROOT / "docs/troubleshooting.md").read_text())
    parts = [part.strip() for text in messages for part in re.split(r"\.\.\.|SIGKILL", text)]
    assert parts and [part for part in parts if part not in ours] == []


def test_the_guide_to_back_ends_shows_the_example_as_it_is():
    page, folder = ROOT / "docs/backends.md", ROOT / "examples/task_spooler"
    assert blocks(page, "python") == [(folder / "paceline_tsp.py").read_text()]
    assert blocks(page, "toml") == [(folder / "pyproject.toml").read_text()]


def test_the_protocol_page_has_the_states_of_a_node_and_names_real_files():
    from paceline.agent import node

    page = (ROOT / "docs/protocol.md").read_text()
    rows = re.findall(r"(?m)^\| `([A-Z_]+)` \|.*\|(.*)\|$", page)
    assert {state: set(re.findall(r"\w+", next_ones)) for state, next_ones in rows} == {
        state.name: {x.name for x in next_ones} for state, next_ones in node._TRANSITIONS.items()
    }
    for path in re.findall(r"`([\w/]+\.py)`", page):
        assert (ROOT / "src/paceline/agent" / path).exists()
