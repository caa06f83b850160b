"""The request that each service wants. The script's text must not mention, link or mark up."""

from __future__ import annotations

import base64
import html
import json
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from .selection import Notice

_SLACK = ("hooks.slack.com", "hooks.slack-gov.com")
_DISCORD = ("discord.com", "discordapp.com")
_LONGEST = 900
"""In characters. Discord takes 2,000 of UTF-16, and ntfy 4,096 bytes of UTF-8."""
_SUPPRESS_EMBEDS = 4
_URGENT = ("failed", "held")


class Post(NamedTuple):
    url: str
    headers: dict[str, str]
    body: bytes


def post_for(url: str, notice: Notice) -> Post:
    parts = urlsplit(url)
    host, text = parts.hostname or "", _printable(notice["text"])
    # Discord's proxy turns Python's own name away.
    headers = {"User-Agent": "Paceline", "Content-Type": "application/json"}
    if parts.username is not None:
        pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    if host.partition(".")[0] == "ntfy":
        headers["Content-Type"] = "text/plain; charset=utf-8"
        headers["Title"] = f"Paceline: {notice['event']}"
        headers["Priority"] = "high" if notice["event"] in _URGENT else "default"
        return Post(url, headers, text.encode())
    fields: dict[str, Any] = notice
    if host in _SLACK:
        fields = {"text": html.escape(text, quote=False), "mrkdwn": False}
        fields.update(unfurl_links=False, unfurl_media=False)
    elif ".".join(host.split(".")[-2:]) in _DISCORD:
        block = "```\n" + text.replace("`", "'") + "\n```"
        fields = {"content": block, "allowed_mentions": {"parse": []}, "flags": _SUPPRESS_EMBEDS}
    return Post(url, headers, json.dumps(fields).encode())


def _printable(text: str) -> str:
    text = "".join(x if x.isprintable() or x == "\n" else " " for x in text[: _LONGEST + 1])
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
