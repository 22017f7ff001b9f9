"""Render a timeline as HTML. Users' text goes into the page as JSON, never as markup."""

import base64
import hashlib
import html
import json
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Literal, NamedTuple

BarKind = Literal["active", "reserved", "frozen", "suspended"]
MarkerKind = Literal["revision", "revocation"]


class Bar(NamedTuple):
    """A period that one sandbox spent in one state. Times are in seconds."""

    sandbox: str
    kind: BarKind
    since: float
    until: float
    replica: str | None = None
    epoch: int | None = None
    cause: str | None = None


class Marker(NamedTuple):
    sandbox: str
    kind: MarkerKind
    at: float
    label: str


class Band(NamedTuple):
    """A period that is shaded across every sandbox's row, such as a fault."""

    label: str
    since: float
    until: float


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


class Timeline(NamedTuple):
    title: str
    summary: str
    bars: Sequence[Bar]
    marks: Sequence[Marker] = ()
    bands: Sequence[Band] = ()
    tables: Sequence[Table] = ()
    tone: Literal["", "good", "warn", "bad"] = ""
    unix_time: bool = False
    """Whether times are Unix times, rather than counted from the start of a run."""
    back: str | None = None
    """The address of the page that it was opened from."""


def render(timeline: Timeline) -> str:
    page, css, js = map(_asset, ("html", "css", "js"))
    data = json.dumps(timeline._asdict(), separators=(",", ":")).replace("<", "\\u003c")
    title, policy = html.escape(timeline.title), content_security_policy()
    return Template(page).substitute(title=title, policy=policy, style=css, script=js, data=data)


def content_security_policy() -> str:
    """Return a Content-Security-Policy that allows only the page's own style and script."""
    style, script = (_hash_source(_asset(suffix)) for suffix in ("css", "js"))
    return f"default-src 'none'; style-src {style}; script-src {script}"


def _asset(suffix: str) -> str:
    return files(__package__).joinpath(f"timeline.{suffix}").read_text(encoding="utf-8")


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
