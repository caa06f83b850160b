"""A launcher on a terminal of 80 columns, and what a person would see there."""

import contextlib

import pexpect
import pyte

from support.sandbox import PACELINE


class Terminal:
    def __init__(self, box, *arguments, env=None):
        self.screen = pyte.Screen(80, 24)
        self.raw = b""
        self._stream = pyte.ByteStream(self.screen)
        env = {**box.env, "TERM": "xterm", "NO_COLOR": "", **(env or {})}
        self.child = pexpect.spawn(
            PACELINE, ["run", *arguments], cwd=box.work, env=env, dimensions=(24, 80)
        )

    def rows(self):
        """Down to the cursor's."""
        with contextlib.suppress(pexpect.TIMEOUT, pexpect.EOF):
            self._feed(self.child.read_nonblocking(1 << 16, timeout=0.01))
        return _filled(self.screen.display[: self.screen.cursor.y + 1])

    def footer(self):
        self.rows()
        return _filled(self.screen.display[self.screen.cursor.y + 1 :])

    def finish(self):
        self.child.expect(pexpect.EOF)
        self._feed(self.child.before)
        return self.child.wait()

    def _feed(self, data):
        self.raw += data
        self._stream.feed(data)


def _filled(rows):
    return [row.rstrip() for row in rows if row.strip()]
