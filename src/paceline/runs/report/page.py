"""Builds pages as trees, so that no text can become markup."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from paceline._version import __version__
from paceline.runs.narration import plain

Content = Element | str | None

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def tag(name: str, /, *children: Content, **attributes: str) -> Element:
    """`name` may carry classes, as in `div.lane.wide`."""
    name, *classes = name.split(".")
    element = Element(name, {"class": " ".join(classes)} if classes else {})
    for key, value in attributes.items():
        element.set(key.replace("_", "-"), plain(value))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + plain(child)
        elif child:
            element.text = (element.text or "") + plain(child)
    return element


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(seconds))


def section(title: str, *children: Content, note: str = "") -> Element:
    return tag("section", tag("h2", title), tag("p.note", note) if note else None, *children)


def table(head: Sequence[str], rows: Iterable[Sequence[Content]]) -> Element:
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    top = tag("tr", *(tag("th", title) for title in head))
    return tag("div.scroll", tag("table", tag("thead", top), tag("tbody", *body)))


def facts(pairs: dict[str, str]) -> Element:
    cards = (tag("div", tag("dt", name), tag("dd", text)) for name, text in pairs.items() if text)
    return tag("dl.facts", *cards)


def document(title: str, *children: Content) -> bytes:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} · Paceline"),
        tag("style", Path(__file__).with_name("page.css").read_text("utf-8")),
    )
    body = tag("body", tag("main", *children), tag("footer", f"Paceline {__version__}"))
    markup = tostring(tag("html", head, body, lang="en"), "unicode", method="html")
    return f"<!doctype html>\n{markup}\n".encode()
