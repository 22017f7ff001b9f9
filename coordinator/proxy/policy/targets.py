"""A request's path and query in the one form that is both judged and forwarded."""

import fnmatch
import glob
import re
import string
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

from coordinator.proxy.policy.globs import Glob
from coordinator.proxy.policy.hosts import Destination

MAX_TARGET_CHARS = 16 * 1024
MAX_SEGMENTS = 128
MAX_PARAMETERS = 256
DEFAULT_PORTS = {"http": 80, "https": 443}

_UNRESERVED = frozenset(string.ascii_letters + string.digits + "-._~")
_ESCAPE = re.compile(r"%([0-9A-Fa-f]{2})?")
_ESCAPES = re.compile(r"(?:%[0-9A-Fa-f]{2})+")
_HIDDEN_DOTS = re.compile(r"(?:^|[/\\])\.\.?(?:$|[/\\;])")


class Target(NamedTuple):
    path: str
    query: str | None
    segments: tuple[str, ...]
    """Decoded, as the server will see them."""
    parameters: dict[str, list[str]]

    @classmethod
    def parse(cls, text: str) -> "Target":
        """From `/path?query`. Raises `ValueError` for what servers could read in several ways."""
        if len(text) > MAX_TARGET_CHARS or not text.startswith("/") or "#" in text:
            raise ValueError(f"a target starts with /, has no #, and fits in {MAX_TARGET_CHARS}")
        raw, mark, query = text.partition("?")
        *folders, last = (_segment(part) for part in raw[1:].split("/"))
        kept: list[str] = []
        for segment in (*folders, last):
            if segment == ".." and not kept:
                raise ValueError("the path climbs above /")
            if segment == "..":
                kept.pop()
            elif segment not in ("", "."):
                kept.append(segment)
        kept += [""] * (last in ("", ".", ".."))
        segments = tuple(map(unquote, kept))
        if len(kept) > MAX_SEGMENTS or query.count("&") >= MAX_PARAMETERS:
            raise ValueError(f"over {MAX_SEGMENTS} segments or {MAX_PARAMETERS} parameters")
        if any(map(_HIDDEN_DOTS.search, segments)):
            raise ValueError("an escape in the path hides a dot segment")
        parameters = parse_qs(query, keep_blank_values=True)
        return cls("/" + "/".join(kept), query if mark else None, segments, parameters)

    @property
    def has_encoded_slash(self) -> bool:
        return "%2F" in self.path


def split_url(url: str) -> tuple[str, Destination, str]:
    """The scheme, the destination, and the rest as it was written."""
    parts = urlsplit(url)
    if parts.scheme not in DEFAULT_PORTS or not url.lower().startswith(f"{parts.scheme}://"):
        raise ValueError("the URL must start with http:// or https://")
    destination = Destination.parse(parts.netloc, DEFAULT_PORTS[parts.scheme])
    rest = url[len(f"{parts.scheme}://{parts.netloc}") :]
    return parts.scheme, destination, rest if rest.startswith("/") else f"/{rest}"


def _segment(raw: str) -> str:
    return _ESCAPE.sub(_escape, quote(raw.partition(";")[0], safe="%!$&'()*+,=:@"))


def _escape(match: re.Match[str]) -> str:
    if match[1] is None or (code := int(match[1], 16)) < 0x20 or code == 0x7F:
        raise ValueError("the path has a broken escape or a control character")
    return chr(code) if chr(code) in _UNRESERVED else match[0].upper()


def _decoded(pattern: str) -> str:
    return _ESCAPES.sub(lambda match: glob.escape(unquote(match[0])), pattern)


def path_glob(pattern: str) -> Glob:
    """A rule's path, to match against `Target.segments`."""
    return Glob([_decoded(part) for part in pattern.removeprefix("/").split("/")])


def in_scope(pattern: str, target: Target) -> bool:
    """An endpoint's own `path`. There `*` crosses slashes, and `/v1/**` includes `/v1`."""
    path, pattern = "/" + "/".join(target.segments), _decoded(pattern)
    folder = pattern.removesuffix("/**")
    return not pattern or any(fnmatch.fnmatchcase(path, each) for each in (pattern, folder))
