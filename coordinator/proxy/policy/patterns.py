"""Check the patterns of paths and queries, and match them against a request's readings."""

import glob
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from coordinator.proxy.policy.globs import Glob, StepBudget, check_syntax
from coordinator.proxy.policy.targets import (
    BAD_ESCAPE,
    DOT_SEGMENT,
    ENCODED_SLASH,
    Spelling,
    Target,
    decode_path,
    fold,
)

SCOPES_KEPT = 256

_ESCAPES = re.compile(r"(?:%[0-9A-Fa-f]{2})+")
_PATH_MISTAKES = (
    (
        re.compile(r"\A[^?]*\?.*[=&]|\?[A-Za-z_*][^/?]*\Z"),
        "a path cannot hold a query; put parameters under `query`",
    ),
    (re.compile(r"[\s\x00-\x1f\x7f]"), "a path cannot hold white space; write a space as %20"),
    (re.compile(r"#"), "a request's path never has a fragment; write a literal # as %23"),
    (re.compile(r"//"), "a path cannot hold //; the pattern with one slash covers it in a deny"),
    (re.compile(r";|%3[Bb]|%5[Cc]"), "servers read ; and backslashes in several ways; use *"),
    (re.compile(r"/:[A-Za-z_]|[<>]"), "a path is not a template; use * for a variable"),
    (re.compile(r"[|^]|\$\Z"), "a path is a glob, and not a regular expression"),
    (BAD_ESCAPE, "a % must start the escape of a printable character; write a literal % as %25"),
)


def check_path(pattern: str) -> str:
    """Return a path's pattern, or raise `ValueError` if it cannot match what it seems to name."""
    check_syntax(pattern, "/")
    for mistake, cause in _PATH_MISTAKES:
        if mistake.search(pattern):
            raise ValueError(cause)
    try:
        decoded = decode_path(pattern)
    except UnicodeDecodeError:
        raise ValueError("an escape is not UTF-8") from None
    if DOT_SEGMENT.search(decoded.replace(ENCODED_SLASH, "/")):
        raise ValueError("a request with a . or .. segment is refused, so this never matches")
    if not decoded.isascii() and "Cf" in map(unicodedata.category, pattern):
        raise ValueError("the path has an invisible character")
    return pattern


def check_query_name(name: str) -> str:
    if not name or name != name.strip() or re.search(r"[*?=&]", name) or _ESCAPES.search(name):
        raise ValueError("must be one parameter's decoded name, with no wildcard")
    return name


def check_query_value(pattern: str) -> str:
    check_syntax(pattern, ".")
    if _ESCAPES.search(pattern):
        raise ValueError("values are matched after decoding, so write it without % escapes")
    return pattern


def literal_prefix(pattern: str) -> str:
    """Return the folded text with which every path that a pattern matches begins."""
    return _fold_path(_decode(re.split(r"[*?[]", pattern, maxsplit=1)[0]))


def path_glob(pattern: str) -> Glob:
    """Compile an allow rule's path, to match `Target.readings`."""
    return Glob(_decode(pattern), "/")


class LooseGlob:
    """A deny rule's pattern, which matches if any of a value's spellings does."""

    def __init__(self, pattern: str, folded: str, separator: str | None) -> None:
        self._folded = Glob(folded, separator, optional_middle=True)
        # Folding can change what a class holds and how long a text is, and so lose a match.
        fragile = "?" in pattern or "[" in pattern or not pattern.isascii()
        self._exact = Glob(pattern, separator, optional_middle=True) if fragile else None

    @classmethod
    def of_path(cls, pattern: str, separator: str | None = "/") -> "LooseGlob":
        return cls(decoded := _decode(pattern), _fold_path(decoded) or "/", separator)

    @classmethod
    def of_value(cls, pattern: str) -> "LooseGlob":
        """Let `*` cross dots, so that adding a dot to a value does not avoid the rule."""
        return cls(pattern, fold(pattern).strip(), None)

    def matches(self, spellings: Iterable[Spelling], budget: StepBudget) -> bool:
        for text, folded in spellings:
            if self._folded.matches(folded, budget):
                return True
            if self._exact is not None and self._exact.matches(text, budget):
                return True
        return False


class PathScope:
    """An endpoint's own `path`. There `*` crosses slashes, and `/v1/**` includes `/v1`."""

    def __init__(self, pattern: str) -> None:
        self._everything = pattern in ("", "**", "/**")
        forms = {pattern, pattern.replace("/**/", "/")}
        forms |= {form.removesuffix("/**") for form in forms}
        self._exact = [Glob(_decode(form), None) for form in sorted(forms) if form]
        self._loose = [LooseGlob.of_path(form, None) for form in sorted(forms) if form]

    def contains(self, target: Target, budget: StepBudget) -> bool:
        """Return whether the target is inside for every common server."""
        return self._everything or all(
            any(each.matches(path, budget) for each in self._exact) for path in target.readings
        )

    def may_contain(self, target: Target, budget: StepBudget) -> bool:
        """Return whether the target is inside for some server."""
        return self._everything or any(g.matches(target.spellings, budget) for g in self._loose)


scope_of = lru_cache(SCOPES_KEPT)(PathScope)


def _decode(pattern: str) -> str:
    return _ESCAPES.sub(lambda match: glob.escape(decode_path(match[0])), pattern)


def _fold_path(decoded: str) -> str:
    return fold(unicodedata.normalize("NFKC", decoded)).replace(ENCODED_SLASH, "/").rstrip("/")
