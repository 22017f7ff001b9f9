"""A sandbox's labels, and the selectors that choose sandboxes by them.

Any Kubernetes label is a valid label, and a selector is written as Kubernetes writes one with `=`,
`!=` and `!`.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field, Strict

from coordinator.errors import InvalidInput
from coordinator.protocol.values import LABEL_KEY_PATTERN, LABEL_VALUE_PATTERN

MAX_LABELS = 32
MAX_LABELS_BYTES = 4096
MAX_SELECTOR_CHARS = 1024
TOO_MANY = f"a sandbox has at most {MAX_LABELS} labels, of {MAX_LABELS_BYTES} bytes in all"

_TERM = re.compile(r"(!?)\s*([^!=\s]*)\s*(?:(==?|!=)\s*(\S*))?")

LabelKey = Annotated[str, Strict(), Field(max_length=317, pattern=LABEL_KEY_PATTERN)]
LabelValue = Annotated[str, Strict(), Field(max_length=63, pattern=LABEL_VALUE_PATTERN)]
Labels = Annotated[dict[LabelKey, LabelValue], Field(max_length=MAX_LABELS)]
LabelChanges = Annotated[dict[LabelKey, LabelValue | None], Field(max_length=MAX_LABELS)]
"""A value of None removes the label."""


def within_limits(labels: Mapping[str, str]) -> bool:
    size = sum(len(key) + len(value) for key, value in labels.items())
    return len(labels) <= MAX_LABELS and size <= MAX_LABELS_BYTES


class _Term(NamedTuple):
    key: str
    value: str | None
    """None stands for any value."""
    negated: bool

    def matches(self, labels: Mapping[str, str]) -> bool:
        return (self.key in labels and self.value in (None, labels[self.key])) != self.negated


class Selector(NamedTuple):
    terms: tuple[_Term, ...]

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(term.matches(labels) for term in self.terms)


@lru_cache(64)
def parse_selector(text: str) -> Selector:
    """Parse a selector. An empty one is an error, so that an unset variable selects nothing."""
    if len(text) > MAX_SELECTOR_CHARS:
        raise InvalidInput(f"a selector has at most {MAX_SELECTOR_CHARS} characters")
    return Selector(tuple(_parse_term(term.strip()) for term in text.split(",")))


def _parse_term(text: str) -> _Term:
    if found := _TERM.fullmatch(text):
        absent, key, operator, value = found.groups()
        valid = re.match(LABEL_KEY_PATTERN, key) and re.match(LABEL_VALUE_PATTERN, value or "")
        if valid and not (absent and operator):
            return _Term(key, value, bool(absent) or operator == "!=")
    raise InvalidInput(
        f"a selector is KEY=VALUE, KEY!=VALUE, KEY or !KEY, with commas between, not {text[:80]!r}"
    )


def _check_selector(text: str) -> str:
    parse_selector(text)
    return text


SelectorText = Annotated[
    str, Strict(), Field(max_length=MAX_SELECTOR_CHARS), AfterValidator(_check_selector)
]
