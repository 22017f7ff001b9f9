"""Reading a YAML file that a person wrote, and remembering the line of everything in it.

Every scalar is kept as the text that was typed, and the models convert those that are numbers or
booleans. YAML's own guesses would turn the ids `007`, `1e3` and `no` into something else.
"""

import difflib
import re
from collections.abc import Sequence
from typing import Any, TypeVar, get_args

import yaml
from pydantic import AfterValidator, BaseModel, ValidationError
from pydantic_core import ErrorDetails

from coordinator.errors import InvalidInput
from coordinator.model.codec import MAX_PROBLEMS_NAMED, in_words, printable

M = TypeVar("M", bound=BaseModel)

MAX_DEPTH = 16
MAX_VALUES = 1_000_000
"""Counted after aliases are expanded."""

_NULLS = ("", "~", "null", "Null", "NULL")
_NAMES_A_FIELD = re.compile(r"\w+: ")

Where = tuple[str, ...]


def matching(pattern: str, words: str) -> AfterValidator:
    """For a field that people write, whose error should not be a regular expression.

    Wire values use `PATTERNS_IN_WORDS` instead, because their JSON Schema must show the pattern.
    """

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.DOTALL):
            raise ValueError(f"must be {words}")
        return text

    return AfterValidator(check)


class Document:
    def __init__(
        self, name: str, text: str, *, most_values: int = MAX_VALUES, keep_blanks: bool = False
    ) -> None:
        self.name, self._most_values, self._keep_blanks = name, most_values, keep_blanks
        self._lines: dict[Where, int] = {(): 1}
        self._values = 0
        try:
            node = (loader := yaml.BaseLoader(text)).get_single_node()
        except yaml.MarkedYAMLError as error:
            line = (error.problem_mark.line if error.problem_mark else 0) + 1
            cause = printable(" ".join(filter(None, [error.context, error.problem])))
            raise InvalidInput(f"{name}:{line}: {cause}") from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise InvalidInput(f"{name}:{line}: {error.reason}") from None
        except (ValueError, OverflowError):
            raise InvalidInput(f"{name}:{loader.line + 1}: an escape names no character") from None
        except RecursionError:
            raise InvalidInput(f"{name}: values are nested more than {MAX_DEPTH} deep") from None
        if not isinstance(node, yaml.MappingNode):
            raise InvalidInput(f"{name}:1: expected a mapping that starts with `version: 1`")
        self._content = self._plain(node, (), 0)

    def read(self, model: type[M]) -> M:
        try:
            return model.model_validate(self._content)
        except ValidationError as error:
            problems = sorted(error.errors(), key=lambda p: p["type"] != "extra_forbidden")
            told = (self._tell(model, problem) for problem in problems[:MAX_PROBLEMS_NAMED])
            raise InvalidInput("\n".join(told)) from None

    def at(self, where: Sequence[str], cause: str) -> str:
        known = tuple(where)
        while known not in self._lines:
            known = known[:-1]
        place = f"{'.'.join(where)}: " if where else ""
        return f"{self.name}:{self._lines[known]}: {printable(place + cause)}"

    def _tell(self, model: type[BaseModel], problem: ErrorDetails) -> str:
        where = [str(part) for part in problem["loc"] if part != "[key]"]
        cause = in_words(problem)
        if problem["type"] == "extra_forbidden":
            close = difflib.get_close_matches(where[-1], _fields_at(model, where[:-1]), 1)
            cause = f"unknown key; did you mean {close[0]}?" if close else "unknown key"
        elif problem["type"] == "value_error" and _NAMES_A_FIELD.match(cause):
            field, _, cause = cause.partition(": ")  # a rule between fields names the one at fault
            where.append(field)
        return self.at(where, cause)

    def _plain(self, node: yaml.Node, where: Where, depth: int) -> Any:
        self._values += 1
        if depth > MAX_DEPTH or self._values > self._most_values:
            limit = (
                f"{MAX_DEPTH} deep, or over {self._most_values} values with its aliases expanded"
            )
            raise InvalidInput(self.at(where, f"the file is more than {limit}"))
        if isinstance(node, yaml.SequenceNode):
            for number, item in enumerate(node.value):
                self._lines[*where, str(number)] = item.start_mark.line + 1
            return [self._plain(x, (*where, str(n)), depth + 1) for n, x in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, where, depth)
        return None if getattr(node, "style", None) is None and node.value in _NULLS else node.value

    def _mapping(self, node: yaml.MappingNode, where: Where, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise InvalidInput(self.at(where, "a key must be plain text"))
            if key.value == "<<" and key.style is None:
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(base, yaml.MappingNode):
                        raise InvalidInput(self.at(where, "only a mapping can be merged with <<"))
                    inherited = {**self._plain(base, where, depth + 1), **inherited}
                continue
            here = (*where, key.value)
            self._lines[here] = key.start_mark.line + 1
            if key.value in own:
                raise InvalidInput(self.at(here, "this key is given twice"))
            own[key.value] = self._plain(value, here, depth + 1)
        if self._keep_blanks:
            return {**inherited, **own}
        # An entry with nothing under it is declared, with the defaults. Any other blank is unset.
        blank: Any = {} if len(where) == 1 else None
        values = {name: blank if value is None else value for name, value in own.items()}
        return {name: value for name, value in {**inherited, **values}.items() if value is not None}


def _fields_at(model: type[BaseModel], where: Sequence[str]) -> list[str]:
    for name in where:
        if field := model.model_fields.get(name):  # otherwise it is an entry's name or number
            model = _model_in(field.annotation) or model
    return list(model.model_fields)


def _model_in(shape: Any) -> type[BaseModel] | None:
    if isinstance(shape, type) and issubclass(shape, BaseModel):
        return shape
    return next(filter(None, map(_model_in, get_args(shape))), None)
