"""Runs a shell script with a file system of its own, in a mount namespace."""

import shutil
import subprocess
import textwrap

from support.sandbox import PACELINE

_UNSHARE = ["unshare", "--map-root-user", "--mount"]


def with_a_tmpfs(box, need, folder, size, shell):
    works = shutil.which("unshare") and subprocess.run([*_UNSHARE, "true"]).returncode == 0
    need(works, "mount namespaces")
    mount = f"mount -t tmpfs -o size={size} tmpfs {folder}"
    text = f"set -e; {mount}; paceline={PACELINE}\n{textwrap.dedent(shell)}"
    return box.execute(*_UNSHARE, "sh", "-c", text, env={"TMPDIR": str(box.root)})


def on_a_small_disk(box, need, shell):
    """PACELINE_HOME holds 256 KiB."""
    box.home.mkdir()
    return with_a_tmpfs(box, need, box.home, "256k", shell)
