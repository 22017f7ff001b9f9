"""Work out what servers may take a request's path and query to mean.

The target is forwarded exactly as the agent wrote it, and servers differ in how they read it: S3
keeps `;v2` and `//`, and Tomcat drops both. So rules apply to all of its readings. An allow must
match every common reading, and a deny needs to match only one of a wider set of spellings.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple
from urllib.parse import unquote, unquote_plus

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.hosts import Destination, parse_url

MAX_TARGET_CHARS = 16 * 1024
MAX_SEGMENTS = 128
MAX_PARAMETERS = 512
MAX_SPELLINGS = 32
MAX_NON_ASCII_CHARS = 1024
"""Unicode normalization is quadratic in the number of combining marks."""
DEFAULT_PORTS = {"http": 80, "https": 443}
ENCODED_SLASH = "\0"
"""What `%2F` becomes in a decoded path, where it must differ from `/`. No path may hold a NUL."""

BAD_ESCAPE = re.compile(r"%(?:[01][0-9a-f]|7f|(?![0-9a-f]{2}))", re.IGNORECASE)
DOT_SEGMENT = re.compile(r"/\.\.? *(?:/|\Z)")
_PLAIN_PATH = re.compile(r"(?:/[-A-Za-z0-9_~@:=,.]*[-A-Za-z0-9_~@:=,]){0,100}+/?")
"""A path that every server reads as it is written, as nearly all are."""
_PATH_PARAMETERS = re.compile(r";[^/]*")
_SLASHES = re.compile(r"//+")
_QUERY_OR_FRAGMENT = re.compile(r"[?#]")
_ARRAY_SUFFIX = re.compile(r"\[[0-9]*\]\Z")


class Spelling(NamedTuple):
    text: str
    folded: str

    @classmethod
    def of(cls, text: str) -> "Spelling":
        return cls(text, fold(text))


class Target:
    """A request's `/path?query`. Its readings are worked out only if a rule needs them."""

    def __init__(self, text: str) -> None:
        """Raise `ProxyError` unless `text` is a target in origin form."""
        if len(text) > MAX_TARGET_CHARS or not text.startswith("/") or "#" in text:
            raise _malformed(f"a target starts with /, has no #, and fits in {MAX_TARGET_CHARS}")
        self.text = text
        self.path, _, self._query = text.partition("?")
        self._is_plain = _PLAIN_PATH.fullmatch(self.path) is not None
        if not self._query:
            self.parameters = {}

    def require_readable(self) -> None:
        """Raise `ProxyError` if the path is ambiguous."""
        if not self._is_plain:
            _ = self._paths

    @property
    def has_encoded_slash(self) -> bool:
        return "%2f" in self.path.lower()

    @property
    def readings(self) -> list[str]:
        """The decoded path as common servers read it. Raises `ProxyError` if it is ambiguous."""
        return [self.path] if self._is_plain else self._paths[0]

    @property
    def spellings(self) -> list[Spelling]:
        """The readings, and every other path that some server takes for the same resource."""
        if self._is_plain:
            return [*map(Spelling.of, dict.fromkeys([self.path, self.path.rstrip("/") or "/"]))]
        return self._paths[1]

    @cached_property
    def _paths(self) -> tuple[list[str], list[Spelling]]:
        if BAD_ESCAPE.search(self.path):
            raise _malformed("the path has a broken escape or a control character")
        try:
            decoded = [decode_path(each) for each in {self.path, _cut_parameters(self.path)}]
        except UnicodeDecodeError:
            raise _malformed("an escape in the path is not UTF-8") from None
        if any(sum(map(each.count, ("/", "\\", ENCODED_SLASH))) > MAX_SEGMENTS for each in decoded):
            raise _malformed(f"the path has over {MAX_SEGMENTS} segments")
        readings = _variants(decoded, _backslashes_as_slashes, _cut_parameters, _merge_slashes)
        others = _variants(
            _variants(decoded, unquote, _normalize_unicode),
            lambda path: path.replace(ENCODED_SLASH, "/"),
            _backslashes_as_slashes,
            lambda path: _QUERY_OR_FRAGMENT.split(path, 1)[0],
            _cut_parameters,
        )
        # Servers resolve dot segments in too many ways to model, and ordinary clients send none.
        if any(map(DOT_SEGMENT.search, others)):
            raise _malformed("the path has a . or .. segment, which servers read in several ways")
        others = _variants(others, _trim_segments, _merge_slashes, lambda p: p.rstrip("/") or "/")
        return readings, [Spelling.of(path) for path in others]

    @cached_property
    def parameter_names(self) -> set[str]:
        """The decoded names, as every server reads them."""
        return {unquote_plus(pair.partition("=")[0]) for pair in self._query.split("&")}

    @cached_property
    def parameters(self) -> dict[str, list[Spelling]]:
        """Every value that some server finds, by `fold_name`. Some also split the query at `;`."""
        if self._query.count("&") + self._query.count(";") >= MAX_PARAMETERS:
            raise _malformed(f"the query has over {MAX_PARAMETERS} parameters")
        found: dict[str, list[Spelling]] = {}
        for pair in {*self._query.split("&"), *self._query.replace(";", "&").split("&")} - {""}:
            name, _, value = map(unquote_plus, pair.partition("="))
            found.setdefault(fold_name(name), []).append(Spelling(value, fold(value).strip()))
        return found


def split_url(url: str) -> tuple[str, Destination, str]:
    """Return the scheme, the destination, and the rest as it was written."""
    parts = parse_url(url)
    if parts.scheme not in DEFAULT_PORTS or not url.lower().startswith(f"{parts.scheme}://"):
        raise ValueError("the URL must start with http:// or https://")
    destination = Destination.parse(parts.netloc, DEFAULT_PORTS[parts.scheme])
    rest = url[len(f"{parts.scheme}://{parts.netloc}") :]
    return parts.scheme, destination, rest if rest.startswith("/") else f"/{rest}"


def decode_path(path: str) -> str:
    return unquote(path.replace("%2F", "%00").replace("%2f", "%00"), errors="strict")


def fold(text: str) -> str:
    """Remove the differences that some servers ignore: letter case, and `+` for a space."""
    # Upper case first, as .NET and Java compare, so that a dotless i equals an i.
    return text.upper().casefold().replace("+", " ")


def fold_name(name: str) -> str:
    """Fold a parameter's name. PHP reads `a.b` as `a_b`, and many servers read `a[]` as `a`."""
    return _ARRAY_SUFFIX.sub("", fold(name).strip()).replace(".", "_").replace(" ", "_")


def _variants(paths: Iterable[str], *changes: Callable[[str], str]) -> list[str]:
    """Apply every subset of `changes`, in their order, to each path."""
    found = dict.fromkeys(paths)
    for change in changes:
        found |= dict.fromkeys(map(change, found))
        if len(found) > MAX_SPELLINGS:
            raise _malformed(f"servers could read the path in over {MAX_SPELLINGS} ways")
    return list(found)


def _cut_parameters(path: str) -> str:
    return _PATH_PARAMETERS.sub("", path)


def _merge_slashes(path: str) -> str:
    return _SLASHES.sub("/", path)


def _backslashes_as_slashes(path: str) -> str:
    return path.replace("\\", "/")


def _trim_segments(path: str) -> str:
    """Drop the dots and spaces that end a segment, as servers on Windows do."""
    return "/".join(segment.rstrip(". ") for segment in path.split("/"))


def _normalize_unicode(path: str) -> str:
    if len(path) - len(path.encode("ascii", "ignore")) > MAX_NON_ASCII_CHARS:
        raise _malformed(f"the path has over {MAX_NON_ASCII_CHARS} characters that are not ASCII")
    return unicodedata.normalize("NFKC", path)


def _malformed(why: str) -> ProxyError:
    return ProxyError("malformed_request", why)
