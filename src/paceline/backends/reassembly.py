"""Puts the lines of a cloud's log service back in order, a mirror for each node."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable

from paceline.agent.formats import numbered_lines
from paceline.backends.mirror import Mirror
from paceline.backends.run_folder import RunFolder

_PATIENCE = 120.0  # for a line that later ones have overtaken
_REMEMBERED = 20_000
_ENDINGS = (b'{"type":"verdict"', b'{"type":"left"')


def add(folder: RunFolder, messages: Iterable[tuple[str, str]], final: bool) -> None:
    """`messages`: each with the service's own id. `final`: wait for no missing line."""
    pieces: defaultdict[str, dict[str, str]] = defaultdict(dict)
    others = {}
    for id, message in messages:
        if piece := numbered_lines.parse(message):
            rank, _, born = piece.node.partition(".")
            pieces[f"node-{born}-{rank}"][str(piece.number)] = piece.text
        else:
            others[id] = message
    for name in pieces.keys() | {path.stem for path in folder.path.glob("node-*.cursor")}:
        _add_pieces(Mirror(folder, name), pieces[name], final)
    mirror = Mirror(folder, "container")
    with mirror.held(wait=True) if others else contextlib.nullcontext():
        seen = dict.fromkeys(mirror.cursor.get("ids", ()))
        if fresh := [text for id, text in others.items() if id not in seen]:
            mirror.cursor["ids"] = list(seen | others)[-_REMEMBERED:]
            lines = (line for text in fresh for line in text.encode(errors="replace").splitlines())
            mirror.append(b"[node!] " + line for line in lines)


def ended_nodes(folder: RunFolder) -> int:
    """How many nodes' last lives have been read to their end."""
    last = {}
    for path in sorted(folder.path.glob("node-*.cursor")):
        mirror = Mirror(folder, path.stem)
        with mirror.held(wait=True):
            last[path.stem.rpartition("-")[2]] = mirror.cursor.get("ended", False)
    return sum(last.values())


def _add_pieces(mirror: Mirror, pieces: dict[str, str], final: bool) -> None:
    with mirror.held(wait=True):
        cursor, now = mirror.cursor, time.time()
        number, text = cursor.get("next", 0), [cursor.get("begun", "")]
        early = {n: x for n, x in (cursor.get("early", {}) | pieces).items() if int(n) >= number}
        if not early:
            return
        give_up = final or now > cursor.get("since", now) + _PATIENCE
        for key in sorted(early, key=int):
            if int(key) > number and not give_up:
                break
            if int(key) > number:
                text.append(
                    f"\n[node!] ({int(key) - number} lines never reached the log service)\n"
                )
            text.append(early.pop(key))
            number = int(key) + 1
        if number > cursor.get("next", 0) or "since" not in cursor:
            cursor["since"] = now
        if not early:
            del cursor["since"]
        *whole, cursor["begun"] = "".join(text).split("\n")
        lines = [numbered_lines.unescape(line) for line in whole if line]
        events = (line for line in lines if line.startswith(b"@"))
        cursor["ended"] = cursor.get("ended") or any(x in e for e in events for x in _ENDINGS)
        cursor.update(next=number, early=early)
        mirror.append(lines)
