"""Reads YAML into values that know their lines.

It builds the values from the parser's events itself. That keeps every scalar as typed (`1e-4`,
`3.10`, `NO`), and lets size and nesting be refused before anything is expanded.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError
from ruamel.yaml.reader import ReaderError

from paceline.job.errors import UsageError, not_utf8, quote

DEPTH_LIMIT = 16
VALUE_LIMIT = 20_000
TEXT_LIMIT = 1 << 20

_NULLS = ("", "~", "null", "Null", "NULL")


class YamlValue(NamedTuple):
    value: Any
    """Text, a list of nodes, or a mapping of text to nodes."""
    line: int
    size: int
    """Of the values in it, with aliases expanded."""
    length: int
    depth: int
    null: bool = False

    def plain(self) -> object:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value


class _Builder:
    def __init__(self, path: Path, stream: Iterator[Any]) -> None:
        self._path = path
        self._stream = stream
        self._anchors: dict[str, YamlValue] = {}

    def document(self) -> YamlValue | None:
        found = None
        for event in self._stream:
            if isinstance(event, events.NodeEvent):
                node = self._node(event, 1)
                if found and not node.null:
                    raise self._error(
                        "the file must hold one document. Remove the '---'.", node.line
                    )
                found = found if node.null else node
        return found

    def _node(self, event: Any, level: int) -> YamlValue:
        line = event.start_mark.line + 1
        if level > DEPTH_LIMIT:
            raise self._too_deep(line)
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(f"*{event.anchor} has no anchor before it. Quote the text.", line)
            return self._anchors[event.anchor]._replace(line=line)
        if event.tag and str(event.tag).rpartition(":")[2] not in ("str", "int", "float", "bool"):
            raise self._error(f"the tag {event.tag} is not supported. Quote the text.", line)
        if isinstance(event, events.ScalarEvent):
            null = not event.style and not event.tag and event.value in _NULLS
            text = event.value.replace("\a", "") if event.style == ">" else event.value
            node = YamlValue(text, line, 1, len(text), 1, null)
        else:
            node = self._collection(isinstance(event, events.MappingStartEvent), line, level)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _collection(self, is_mapping: bool, line: int, level: int) -> YamlValue:
        members: list[YamlValue] = []
        count, length, depth = 1, 0, 1
        while not isinstance(event := next(self._stream), events.CollectionEndEvent):
            member = self._node(event, level + 1)
            members.append(member)
            count, length = count + member.size, length + member.length
            depth = max(depth, member.depth + 1)
            if count > VALUE_LIMIT or length > TEXT_LIMIT:
                raise self._error(
                    f"with its aliases expanded, the file holds more than {VALUE_LIMIT} values or "
                    f"{TEXT_LIMIT >> 20} MiB of text. Keep data in a file of its own.",
                    member.line,
                )
            if depth > DEPTH_LIMIT:
                raise self._too_deep(member.line)
        return YamlValue(
            self._mapping(members) if is_mapping else members, line, count, length, depth
        )

    def _mapping(self, members: list[YamlValue]) -> dict[str, YamlValue]:
        merged: dict[str, YamlValue] = {}
        own: dict[str, YamlValue] = {}
        for key, value in zip(members[::2], members[1::2], strict=True):
            if not isinstance(key.value, str):
                raise self._error("a key must be plain text. Put braces in quotes.", key.line)
            if key.value == "<<":
                for source in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(source.value, dict):
                        raise self._error("'<<' takes a mapping. Give it one.", key.line)
                    merged = {**source.value, **merged}
            elif key.value in own:
                first = own[key.value].line
                problem = f"{quote(key.value)} repeats the key on line {first}. Remove one of them."
                raise self._error(problem, key.line)
            else:
                own[key.value] = value._replace(line=key.line)
        return {**merged, **own}

    def _too_deep(self, line: int) -> UsageError:
        return self._error(f"nested more than {DEPTH_LIMIT} levels deep. Flatten it.", line)

    def _error(self, problem: str, line: int) -> UsageError:
        return UsageError(problem, f"{self._path}:{line}")


def parse(path: Path, data: bytes) -> YamlValue | None:
    """None if the file holds nothing."""
    try:
        return _Builder(path, YAML(typ="safe", pure=True).parse(data)).document()
    except YAMLError as error:
        raise _syntax_error(path, data.decode(errors="replace"), error) from None
    except (AssertionError, ValueError, OverflowError) as error:  # a bad %YAML or \U escape
        raise UsageError(f"not valid YAML: {error}. Correct it.", str(path)) from None


def _syntax_error(path: Path, text: str, error: Any) -> UsageError:
    if isinstance(error, ReaderError) and (found := re.search("[\0\ufffd]", text)):
        return not_utf8(path, text.count("\n", 0, found.start()) + 1)
    mark = getattr(error, "problem_mark", None)
    line = mark.line + 1 if mark else text.count("\n", 0, getattr(error, "position", 0)) + 1
    problem = getattr(error, "problem", None) or getattr(error, "reason", "unreadable")
    remedy = "Check the indentation, and quote text that holds ': ', '#' or brackets."
    if "\\t" in problem:
        remedy = "Use spaces, not tabs."
    elif "\u00a0" in text:
        remedy = "The file holds no-break spaces, as text from a web page does: use plain ones."
    elif (context := getattr(error, "context_mark", None)) and context.line + 1 != line:
        problem += f" ({error.context} from line {context.line + 1})"
    if mark and not text[mark.index :].strip():
        remedy = f"If the file was cut off, restore the rest. {remedy}"
    return UsageError(f"not valid YAML: {problem}. {remedy}", f"{path}:{line}")
