"""Lays many ranks' output onto one file or terminal: lines whole and labelled, bars in place."""

from __future__ import annotations

from collections.abc import Callable, Hashable

_ERASE = b"\r\x1b[K"
_HOLD_LIMIT = 16 << 20


class Screen:
    def __init__(self, write: Callable[[bytes], None], columns: int | None, live: bool) -> None:
        """`columns`: None unless it is a terminal. `live`: someone is watching as it comes."""
        self._write = write
        self._columns = columns
        self._live = live
        self._held: dict[Hashable, tuple[bytes, bytearray]] = {}
        """Unfinished lines that are not on the screen, with their labels."""
        self._open: tuple[Hashable, bytes] | None = None
        """The stream whose unfinished line the cursor is on, and its label."""
        self._visible = b""
        """That line since its last carriage return, if it is short enough to be erased."""
        self._erasable = True
        self._labelled = False

    def output(self, key: Hashable, label: bytes, data: bytes) -> None:
        """`data` is whole lines, or a piece of one line."""
        if data.endswith(b"\n") or (self._open and self._open[0] == key):
            self._show(key, label, data)
            return
        held = self._held.setdefault(key, (label, bytearray()))[1]
        held += data
        redraws = self._live and b"\r" in data
        if redraws or sum(len(text) for _, text in self._held.values()) > _HOLD_LIMIT:
            self._show(key, label, b"")

    @property
    def on_a_bar(self) -> bool:
        """There may then be text to the right of the cursor."""
        return any(mark in self._visible for mark in (b"\r", b"\b", b"\x1b"))

    @property
    def mid_sentence(self) -> bool:
        return self._open is not None and not self.on_a_bar

    def remark(self, text: bytes) -> None:
        self._leave_line()
        self._write(text + b"\n")

    def pause(self, long: bool) -> None:
        """Nothing more has come for now, so a prompt or a bar may take the last line."""
        if self._held and not self._open and (self._columns or long):
            key = next(reversed(self._held))
            self._show(key, self._held[key][0], b"")

    def close(self) -> None:
        if self._open:
            self._show(*self._open, b"\n")
        for key, (label, _) in list(self._held.items()):
            self._show(key, label, b"\n")

    def _show(self, key: Hashable, label: bytes, data: bytes) -> None:
        if not self._open or self._open[0] != key:
            if self._open and self._open[1] == label and b"\r" not in self._visible:
                self._erasable = False  # most likely a prompt that has been answered
            self._leave_line()
            data = bytes(self._held.pop(key, (label, b""))[1]) + data
        finished = data.endswith(b"\n")
        text = data[:-1].replace(b"\n", b"\n" + label) + b"\n" if finished else data
        if b"\r" in text:  # the label is drawn again before each redraw
            text = text.replace(b"\r", b"\r" + label).replace(b"\r" + label + b"\n", b"\r\n")
            text = text.replace(label + b"\r" + label, b"\r" + label)
            if data.endswith(b"\r"):
                text = text.removesuffix(label)
        after_return = self._open and not self._labelled and data.startswith(b"\n")
        if not (self._labelled or after_return or data.startswith(b"\r")):
            text = label + text
        self._write(text)
        if finished:
            self._reset()
            return
        self._open, self._labelled = (key, label), not data.endswith(b"\r")
        line = self._visible + data
        self._visible = line[max(line.rstrip(b"\r").rfind(b"\r"), 0) :][-4096:]
        width = len(self._visible.strip(b"\r").decode(errors="replace")) + len(label)
        self._erasable = self._erasable and width <= (self._columns or 0)

    def _leave_line(self) -> None:
        if self._open and self._erasable:
            key, label = self._open
            self._held[key] = (label, bytearray(self._visible))
            self._write(_ERASE)
        elif self._open:
            self._write(b"\n")
        self._reset()

    def _reset(self) -> None:
        self._open, self._visible, self._erasable, self._labelled = None, b"", True, False
