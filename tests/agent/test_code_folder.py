"""What a restart may do to the job's copy of the code."""

import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.agent.system import digests
from paceline.agent.system.code_folder import CodeFolder

FILE, LINK = stat.S_IFREG | 0o644, stat.S_IFLNK | 0o777


def sent(text):
    return (LINK, text[2:].encode()) if text.startswith("->") else (FILE, text.encode())


class Node:
    def __init__(self, run, **submitted):
        self.run, self.code = run, run / "code"
        self.code.mkdir()
        self.submitted = {f"code/{x}": digests.of_file(*sent(y)) for x, y in submitted.items()}
        for name, text in submitted.items():
            self.save(name, text)

    def save(self, name, text):
        (self.code / name).parent.mkdir(parents=True, exist_ok=True)
        (self.code / name).write_text(text)

    def restart(self, files, meanwhile=lambda: None):
        """As by a new agent. None removes a file. Return the names that were left alone."""

        def read(name):
            meanwhile()
            return written[name]

        written = {f"code/{x}": sent(text) for x, text in files.items() if text is not None}
        wanted = {name: digests.of_file(*file) for name, file in written.items()}
        removed = [f"code/{name}" for name, text in files.items() if text is None]
        left = CodeFolder(str(self.run), self.submitted, time.time()).update(wanted, removed, read)
        return [name.removeprefix("code/") for names in left for name in names]

    def files(self):
        paths = (path for path in self.code.rglob("*") if path.is_file())
        return {str(path.relative_to(self.code)): path.read_text() for path in paths}


def test_only_what_paceline_has_put_there_is_replaced_or_removed(tmp_path):
    node = Node(tmp_path, a="1", b="1", c="1", d="1")
    (node.code / "a").chmod(0o700)
    for name in ("c", "d", "e"):
        node.save(name, "job")
    changes = {"a": "2", "b": None, "c": "2", "d": None, "e": "2", "f": "2"}
    assert node.restart(changes) == ["c", "e", "d"]
    assert node.restart(changes) == ["c", "e"], "only an edit with no effect is told of again"
    assert node.files() == {"a": "2", "c": "job", "d": "job", "e": "job", "f": "2"}
    (node.code / "c").unlink()
    assert node.restart({**changes, "a": "1", "e": None, "f": None}) == ["e"]
    assert node.files() == {"a": "1", "c": "2", "d": "job", "e": "job"}


def test_a_copy_that_is_sent_back_does_not_make_a_checkpoint_ours(tmp_path):
    node = Node(tmp_path)
    node.save("out/ckpt", "100")
    assert node.restart({"out/ckpt": "100"}) == []
    assert node.restart({"out/ckpt": None}) == ["out/ckpt"]
    assert node.files() == {"out/ckpt": "100"}


def test_an_old_checkpoint_that_comes_back_is_not_the_latest(tmp_path):
    node = Node(tmp_path, source="1")
    node.save("out/900/model", "900")
    node.restart({"out/100/model": "100", "source": "2"})
    for pattern in ("out/*", "out/*/model"):
        assert "900" in max(node.code.glob(pattern), key=os.path.getmtime).parts
    assert os.path.getmtime(node.code / "source") >= os.path.getmtime(node.code / "out/900")


@pytest.mark.parametrize("submitted", [{}, {"ckpt": "0"}])
def test_a_job_that_saves_during_the_update_wins(tmp_path, submitted):
    node = Node(tmp_path, **submitted)
    assert node.restart({"ckpt": "old"}, lambda: node.save("ckpt", "newer")) == ["ckpt"]
    assert node.files() == {"ckpt": "newer"}


def test_folders_and_links(tmp_path):
    node = Node(tmp_path, **{"was/x": "1", "same/x": "1", "file": "1", "gone/x": "1"})
    (tmp_path / "scratch").mkdir()
    (tmp_path / "scratch/ckpt").write_text("job")
    (node.code / "out").symlink_to(tmp_path / "scratch")
    node.save("taken/ckpt", "job")
    node.save("log", "job")
    changes = {"was/x": None, "was": "->same", "file": None, "file/x": "2", "gone/x": None}
    changes |= {"out/ckpt": None, "out/new": "2", "taken": "2", "log/x": "2"}
    for _ in range(2):
        assert sorted(node.restart(changes)) == ["log/x", "out/new", "taken"]
        assert node.files() == {"same/x": "1", "file/x": "2", "taken/ckpt": "job", "log": "job"}
    assert os.listdir(tmp_path / "scratch") == ["ckpt"] and not (node.code / "gone").exists()
    assert os.readlink(node.code / "was") == "same"


def test_nodes_on_one_disk_may_update_it_at_once(tmp_path):
    names = [f"package{number}/{number}" for number in range(10)]
    node = Node(tmp_path, **dict.fromkeys([*names, *(f"{x}.old" for x in names)], "0"))
    node.save("ckpt", "job")
    for version in "123":
        files = dict.fromkeys([*names, *(f"new{version}/{x}" for x in names)], version)
        changes = {**dict.fromkeys(node.files()), **files, "ckpt": "old"}
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(node.restart, [changes] * 6)) == [["ckpt"]] * 6
        assert node.files() == {**files, "ckpt": "job"}
