"""The backup of what a job saves beside its code."""

import os
import shutil

import pytest

from paceline.agent.saved_files.backup import Backup
from paceline.agent.saved_files.folder import Folder

CUT_OFF = "PK\x03\x04 and no more"


class Node:
    def __init__(self, root, name):
        self.code = root / name / "code"
        self.code.mkdir(parents=True)
        self.folder = Folder.of_the_code(str(self.code))
        self.backup = Backup(self.folder, str(root / "outputs"))

    def save(self, files, is_running=True):
        for name, text in files.items():
            (self.code / name).parent.mkdir(exist_ok=True)
            (self.code / name).write_text(text)
        self.backup.update(self.folder.saved({}), is_running)


def files(folder):
    found = (x for x in folder.rglob("*") if x.is_file() and not x.name.startswith("."))
    return {str(x.relative_to(folder)): x.read_text() for x in found}


def test_files_come_back_with_their_links_modes_and_order(tmp_path):
    first, second = Node(tmp_path, "a"), Node(tmp_path, "b")
    first.save({"old/model": "0", "z": "1", "a": "2", "config": "job"})
    shutil.rmtree(first.code / "old")
    (first.code / "latest").symlink_to("a")
    (first.code / "z").chmod(0o700)
    os.utime(first.code / "a", (0, 2**32))
    first.save({})
    assert sorted(os.listdir(tmp_path / "outputs")) == [".paceline-index.json", "a", "config", "z"]
    (second.code / "config").write_text("sent")
    assert second.backup.restore() == ["config"]
    assert files(second.code) == files(first.code) and os.readlink(second.code / "latest") == "a"
    assert (second.code / "z").stat().st_mode & 0o777 == 0o700
    assert max("za", key=lambda name: (second.code / name).stat().st_mtime) == "a"
    assert second.folder.saved({}).keys() == {"a", "z", "config", "latest"}


def test_a_save_that_is_under_way_displaces_no_whole_one(tmp_path):
    node = Node(tmp_path, "a")
    whole = {"1/model.pt": "1", "last/model.pt": "1", "last/step": "1"}
    node.save(whole)
    shutil.rmtree(node.code / "1")
    node.save({"last/step": "22", "last/model.pt": CUT_OFF, "log": "on"})
    assert files(tmp_path / "outputs") == {**whole, "log": "on"}
    node.save({}, is_running=False)
    assert files(tmp_path / "outputs") == files(node.code)


def test_nothing_is_restored_through_a_link(tmp_path):
    Node(tmp_path, "a").save({"out/model": "1"})
    second = Node(tmp_path, "b")
    (second.code / "out").symlink_to(tmp_path)
    with pytest.raises(OSError, match="a link stands in the way"):
        second.backup.restore()
    assert not (tmp_path / "model").exists()
