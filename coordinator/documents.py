"""Read a YAML file that a person wrote, within limits, and report each mistake with its line.

Every scalar is kept as the text that was typed, and the models convert those that are numbers or
booleans. YAML's own guesses would turn the ids `007`, `1e3` and `no` into something else.

Values are built from libyaml's events and counted as they arrive, so a file is refused as soon as
it passes a limit. An alias counts as all that it stands for, which is what validation will visit.
"""

import difflib
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar, get_args

import yaml
from pydantic import AfterValidator, BaseModel, ValidationError
from pydantic_core import ErrorDetails

from coordinator.errors import InvalidInput
from coordinator.protocol.codec import MAX_PROBLEMS_NAMED, in_words, printable

M = TypeVar("M", bound=BaseModel)

MAX_DEPTH = 16
MAX_KEY_CHARS = 1024
MAX_ANCHORS = 10_000
MAX_VALUES = 200_000
MAX_CHARS = 8 * 1024 * 1024
VALUES_PER_MAPPING = 3
"""How many values a mapping or a blank counts as. Each may become a model, which costs more."""

_NULLS = frozenset(("", "~", "null", "Null", "NULL"))
_NAMES_A_FIELD = re.compile(r"\w+: ")
_TAG_DIRECTIVE = re.compile("%TAG(?<![^\n\r\x85\u2028\u2029\ufeff]%TAG)")


def matching(pattern: str, words: str) -> AfterValidator:
    """Return a validator for `pattern` whose error says "must be `words`".

    Wire values use `PATTERNS_IN_WORDS` instead, because their JSON Schema must show the pattern.
    """

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.DOTALL):
            raise ValueError(f"must be {words}")
        return text

    return AfterValidator(check)


class _Anchored(NamedTuple):
    """An anchor's value, and what each alias of it adds to the file's totals and depth."""

    value: Any
    values: int
    chars: int
    height: int


class _Parser:
    """Build plain lists, dicts and text from one YAML document."""

    def __init__(self, name: str, text: str, most_values: int, most_chars: int) -> None:
        self._name, self._next_event = name, yaml.CBaseLoader(text).get_event
        self._most_values, self._most_chars = most_values, most_chars
        self._values = self._chars = self._deepest = 0
        self._anchors: dict[str, _Anchored] = {}
        self._path: list[str | int] = []
        self.lines: dict[int, tuple[Any, Any]] = {}
        """Maps the `id` of each list or dict to that object and the lines of its items or keys."""

    def parse(self) -> dict[str, Any]:
        self._next_event()  # the stream's start
        started = isinstance(self._next_event(), yaml.DocumentStartEvent)
        if not started:
            raise InvalidInput(f"{self._name}:1: it is empty; expected a mapping with `version: 1`")
        if not isinstance(first := self._next_event(), yaml.MappingStartEvent):
            raise InvalidInput(f"{self._name}:1: expected a mapping that starts with `version: 1`")
        content: dict[str, Any] = self._value(first, 0)
        self._next_event()  # the document's end
        if not isinstance(more := self._next_event(), yaml.StreamEndEvent):
            raise self._error(more, "expected one document, and a second starts here")
        return content

    def _value(self, event: Any, depth: int) -> Any:
        kind = type(event)
        if kind is yaml.AliasEvent:
            if (anchored := self._anchors.get(event.anchor)) is None:
                raise self._error(event, "this alias is undefined, or is inside its own anchor")
            self._count(event, anchored.values, anchored.chars, depth + anchored.height)
            return anchored.value
        if event.anchor is not None:
            return self._anchored(event, depth)
        if kind is yaml.ScalarEvent:
            blank = not event.style and event.value in _NULLS
            self._count(event, VALUES_PER_MAPPING if blank else 1, len(event.value), depth)
            return None if blank else event.value
        is_list = kind is yaml.SequenceStartEvent
        self._count(event, 1 if is_list else VALUES_PER_MAPPING, 0, depth)
        return self._list(depth) if is_list else self._dict(depth)

    def _anchored(self, event: Any, depth: int) -> Any:
        anchor, event.anchor = event.anchor, None
        if len(self._anchors) >= MAX_ANCHORS:
            raise self._error(event, f"the file has over {MAX_ANCHORS} anchors")
        if anchor in self._anchors:
            raise self._error(event, "this anchor is given twice")
        values, chars, deepest, self._deepest = self._values, self._chars, self._deepest, depth
        value = self._value(event, depth)
        size = self._values - values, self._chars - chars, self._deepest - depth
        self._anchors[anchor], self._deepest = _Anchored(value, *size), max(deepest, self._deepest)
        return value

    def _list(self, depth: int) -> list[Any]:
        items: list[Any] = []
        lines = []
        self._path.append(0)
        while type(event := self._next_event()) is not yaml.SequenceEndEvent:
            self._path[-1] = len(items)
            lines.append(_line(event))
            items.append(self._value(event, depth + 1))
        self._path.pop()
        self.lines[id(items)] = items, lines
        return items

    def _dict(self, depth: int) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        lines: dict[str, int] = {}
        bases: list[Any] = []
        while type(event := self._next_event()) is not yaml.MappingEndEvent:
            key = self._key(event, depth)
            if key == "<<" and not getattr(event, "style", None):
                self._count(event, VALUES_PER_MAPPING, 0, depth)
                merged = self._value(self._next_event(), depth + 1)
                merged = merged if isinstance(merged, list) else [merged]
                if not all(isinstance(base, dict) for base in merged):
                    raise self._error(event, "only a mapping can be merged with <<")
                bases += merged
                continue
            self._path.append(key)
            if key in entries:
                raise self._error(event, "this key is given twice")
            lines[key] = _line(event)
            entries[key] = self._value(self._next_event(), depth + 1)
            self._path.pop()
        for base in bases:
            # Nested merges copy the same keys again at each level, so each copy counts.
            self._count(event, len(base), 0, depth)
            for key in [key for key in base if key not in entries]:
                entries[key], lines[key] = base[key], self.lines[id(base)][1][key]
        self.lines[id(entries)] = entries, lines
        return entries

    def _key(self, event: Any, depth: int) -> str:
        if type(event) is yaml.ScalarEvent and event.anchor is None:
            key = event.value
            self._chars += len(key)
        else:
            key = self._value(event, depth + 1)
        if not isinstance(key, str) or len(key) > MAX_KEY_CHARS:
            raise self._error(event, f"a key must be text of at most {MAX_KEY_CHARS} characters")
        return key

    def _count(self, event: Any, values: int, chars: int, depth: int) -> None:
        """Add to the file's totals, and raise if they or the depth pass a limit."""
        self._values += values
        self._chars += chars
        if depth > self._deepest:
            if depth > MAX_DEPTH:
                raise self._error(event, f"values are nested more than {MAX_DEPTH} deep")
            self._deepest = depth
        if self._values > self._most_values or self._chars > self._most_chars:
            limits = f"{self._most_values} values or {self._most_chars} characters"
            raise self._error(event, f"with its aliases expanded, the file is over {limits}")

    def _error(self, event: Any, cause: str) -> InvalidInput:
        path = [str(part) for part in self._path]
        return InvalidInput(_format_error(self._name, _line(event), path, cause))


class Document:
    def __init__(
        self,
        name: str,
        text: str,
        *,
        most_values: int = MAX_VALUES,
        most_chars: int = MAX_CHARS,
        keep_blanks: bool = False,
    ) -> None:
        """Parse `text`, or raise `InvalidInput`. Both limits apply with aliases expanded."""
        self.name, self._keep_blanks = name, keep_blanks
        if directive := _TAG_DIRECTIVE.search(text):
            # libyaml compares each with all the others, and copies its prefix into every tag.
            line = text.count("\n", 0, directive.start()) + 1
            raise InvalidInput(f"{name}:{line}: %TAG directives are not supported")
        parser = _Parser(name, text, most_values, most_chars)
        try:
            self.content, self._lines = parser.parse(), parser.lines
        except yaml.MarkedYAMLError as error:
            line, column = (at.line, at.column) if (at := error.problem_mark) else (0, 0)
            cause = " ".join(filter(None, [error.context, error.problem]))
            if cause.endswith("cannot start any token"):  # libyaml does not say which
                cause += f": {''.join(text.splitlines()[line : line + 1])[column : column + 1]!r}"
            raise InvalidInput(f"{name}:{line + 1}: {printable(cause)}") from None
        except yaml.reader.ReaderError as error:
            line = text.encode().count(b"\n", 0, error.position) + 1
            raise InvalidInput(f"{name}:{line}: {error.reason}") from None
        except UnicodeDecodeError:
            raise InvalidInput(f"{name}: an escape in a tag names no character") from None

    def read(self, model: type[M]) -> M:
        """Validate the content. Validators get a `Counter` as context, for limits on the file."""
        content = self.content if self._keep_blanks else _without_blanks(self.content, 0)
        try:
            return model.model_validate(content, context=Counter())
        except ValidationError as error:
            problems = sorted(error.errors(), key=lambda p: p["type"] != "extra_forbidden")
            messages = (self._explain(model, problem) for problem in problems[:MAX_PROBLEMS_NAMED])
            raise InvalidInput("\n".join(messages)) from None

    def at(self, where: Sequence[str], cause: str) -> str:
        """Prefix `cause` with the file, the field, and the line of the nearest value to it."""
        value: Any = self.content
        line = 1
        for part in where:
            try:
                key = int(part) if isinstance(value, list) else part
                value, line = value[key], self._lines[id(value)][1][key]
            except (LookupError, TypeError, ValueError):
                break
        return _format_error(self.name, line, where, cause)

    def _explain(self, model: type[BaseModel], problem: ErrorDetails) -> str:
        where = [str(part) for part in problem["loc"] if part != "[key]"]
        cause = in_words(problem)
        if problem["type"] == "extra_forbidden":
            close = difflib.get_close_matches(where[-1], _fields_at(model, where[:-1]), 1)
            cause = f"unknown key; did you mean {close[0]}?" if close else "unknown key"
        elif problem["type"] == "value_error" and _NAMES_A_FIELD.match(cause):
            # a validator of several fields starts its message with the field at fault
            field, _, cause = cause.partition(": ")
            where.append(field)
        return self.at(where, cause)


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _format_error(name: str, line: int, where: Sequence[str], cause: str) -> str:
    place = f"{'.'.join(where)}: " if where else ""
    return f"{name}:{line}: {printable(place + cause)}"


def _without_blanks(value: Any, depth: int) -> Any:
    """Drop blank fields. A section's blank entry becomes `{}`, which takes the defaults."""
    if isinstance(value, list):
        return [_without_blanks(item, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: {} if item is None else _without_blanks(item, depth + 1)
        for key, item in value.items()
        if item is not None or depth == 1
    }


def _fields_at(model: type[BaseModel], where: Sequence[str]) -> list[str]:
    for name in where:
        if field := model.model_fields.get(name):  # otherwise it is an entry's name or number
            model = _model_in(field.annotation) or model
    return list(model.model_fields)


def _model_in(shape: Any) -> type[BaseModel] | None:
    if isinstance(shape, type) and issubclass(shape, BaseModel):
        return shape
    return next(filter(None, map(_model_in, get_args(shape))), None)
