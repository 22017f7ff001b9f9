"""Reading `cell.yaml`, and remembering the line of everything in it.

Every scalar is kept as the text that was typed, and the models convert those that are numbers or
booleans. YAML's own guesses would turn the ids `007`, `1e3` and `no` into something else.
"""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from coordinator.errors import InvalidInput
from coordinator.files import read_text
from coordinator.model import declaration as d
from coordinator.model.codec import MAX_PROBLEMS_NAMED, in_words, printable

MAX_DEPTH = 16
MAX_VALUES = 1_000_000
"""Counted after aliases are expanded."""

_NULLS = ("", "~", "null", "Null", "NULL")
_FIELDS: dict[str, type[BaseModel]] = {
    "": d.Declaration,
    "operators": d.DeclaredOperator,
    "authorities": d.DeclaredAuthority,
    "pools": d.DeclaredPool,
    "workspaces": d.WorkspaceTerms,
    "quota": d.Quota,
}

Where = tuple[str, ...]


class CellFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: dict[Where, int] = {(): 1}
        self._values = 0
        text = read_text(path, d.MAX_DECLARATION_BYTES, "the declaration")
        try:
            node = (loader := yaml.BaseLoader(text)).get_single_node()
        except yaml.MarkedYAMLError as error:
            line = (error.problem_mark.line if error.problem_mark else 0) + 1
            cause = printable(" ".join(filter(None, [error.context, error.problem])))
            raise InvalidInput(f"{path}:{line}: {cause}") from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise InvalidInput(f"{path}:{line}: {error.reason}") from None
        except (ValueError, OverflowError):
            raise InvalidInput(f"{path}:{loader.line + 1}: an escape names no character") from None
        except RecursionError:
            raise InvalidInput(f"{path}: values are nested more than {MAX_DEPTH} deep") from None
        if not isinstance(node, yaml.MappingNode):
            raise InvalidInput(f"{path}:1: expected a mapping that starts with `version: 1`")
        try:
            self.declaration = d.Declaration.model_validate(self._plain(node, (), 0))
        except ValidationError as error:
            problems = sorted(error.errors(), key=lambda p: p["type"] != "extra_forbidden")
            raise InvalidInput("\n".join(map(self._tell, problems[:MAX_PROBLEMS_NAMED]))) from None

    def at(self, where: Sequence[str], cause: str) -> str:
        known = tuple(where)
        while known not in self._lines:
            known = known[:-1]
        place = f"{'.'.join(where)}: " if where else ""
        return f"{self._path}:{self._lines[known]}: {printable(place + cause)}"

    def _tell(self, problem: ErrorDetails) -> str:
        where = [str(part) for part in problem["loc"] if part != "[key]"]
        cause = in_words(problem)
        if problem["type"] == "extra_forbidden":
            section = "quota" if len(where) == 4 else where[0] if len(where) == 3 else ""
            close = difflib.get_close_matches(where[-1], _FIELDS[section].model_fields, 1)
            cause = f"unknown key; did you mean {close[0]}?" if close else "unknown key"
        elif problem["type"] == "value_error":  # a rule between fields names the one at fault
            field, _, cause = cause.partition(": ")
            where.append(field)
        return self.at(where, cause)

    def _plain(self, node: yaml.Node, where: Where, depth: int) -> Any:
        self._values += 1
        if depth > MAX_DEPTH or self._values > MAX_VALUES:
            limit = f"{MAX_DEPTH} deep, or over {MAX_VALUES} values with its aliases expanded"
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
        # An entry with nothing under it is declared, with the defaults. Any other blank is unset.
        blank: Any = {} if len(where) == 1 else None
        values = {name: blank if value is None else value for name, value in own.items()}
        return {name: value for name, value in {**inherited, **values}.items() if value is not None}
