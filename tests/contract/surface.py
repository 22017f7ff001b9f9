"""Everything that a user's program can name. `make schemas` adds to the record, and never cuts it.

Each line of the record is one thing, and then its parts. What a caller must give is a single part,
so that a new required argument or field shows as the loss of the old one.
"""

import inspect
import json
import re
from enum import Enum
from pathlib import Path

import click
from pydantic import BaseModel

import coordinator
from coordinator.chaos.real.lab import Lab
from coordinator.cli import coordinator as root_command
from coordinator.cli import load_command
from coordinator.proxy.credentials.providers import Providers
from coordinator.proxy.supervisor.settings import Settings
from coordinator.proxy.wire.messages import KNOWN
from coordinator.testing import MemoryCell
from tests.contract.generate import files

RECORD = Path(__file__).with_name("surface.txt")
CONSTRUCTED_BY_USERS = ("Fence", "MemoryCell", "PublicKey")
"""The other classes come from `connect`, `load` or `generate`, or are given to the caller."""


def _requires(names):
    return f"requires({','.join(names)})"


def _signature(function):
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    needed = [p.name for p in given if p.default is p.empty and "VAR" not in p.kind.name]
    yield _requires(needed)
    yield "awaited" if inspect.iscoroutinefunction(function) else "called"
    for place, each in enumerate(given):
        name = f"{place}:{each.name}" if each.kind is each.POSITIONAL_OR_KEYWORD else each.name
        yield name if each.default is each.empty else f"{name}={each.default!r}".replace(" ", "")


def _classes():
    for kind in (*(getattr(coordinator, name) for name in coordinator.__all__), MemoryCell, Lab):
        own = [base for base in kind.__mro__ if base.__module__.startswith("coordinator")]
        members = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
        for base in own:  # attributes that a constructor sets
            code = (
                inspect.getsource(base.__init__)
                if inspect.isfunction(vars(base).get("__init__"))
                and base.__init__.__code__.co_filename.endswith(".py")
                else ""
            )
            members.update(re.findall(r"self\.(\w+)(?=[\w., :|\[\]]* = )", code))
        members = {name for name in members if not name.startswith(("_", "model_"))}
        values = [f"{m.name}={m.value}" for m in kind] if issubclass(kind, Enum) else members
        bases = [
            f"is({base.__name__})" for base in kind.__mro__[1:-1] if issubclass(kind, Exception)
        ]
        yield f"class {kind.__name__}", [*values, *bases]
        if kind.__name__ in CONSTRUCTED_BY_USERS:
            yield f"call {kind.__name__}", _signature(kind)
        for name in members - set(kind.model_fields if issubclass(kind, BaseModel) else ()):
            if callable(member := getattr(kind, name, None)) and inspect.isroutine(member):
                yield f"call {kind.__name__}.{name}", _signature(member)


def _commands(command=root_command, name="coordinator"):
    options = [each for each in command.params if isinstance(each, click.Option)]
    choices = [f"{p.opts[0]}={c}" for p in command.params for c in getattr(p.type, "choices", ())]
    needed = _requires(each.opts[0] for each in command.params if each.required)
    yield f"command {name}", [needed, *(flag for each in options for flag in each.opts), *choices]
    for word, inner in getattr(command, "commands", {}).items():
        inner = load_command(word) if command is root_command else inner
        yield from _commands(inner, f"{name} {word}")


def _fields(kind, schema):
    shapes = {schema.get("title"): schema, **schema.get("$defs", {})}
    for name, shape in shapes.items():
        if "properties" in shape:
            yield (
                f"{kind} {name}",
                [_requires(sorted(shape.get("required", ()))), *shape["properties"]],
            )
        elif "enum" in shape:
            yield f"{kind} {name}", shape["enum"]


def _formats():
    documents = {name: json.loads(text) for name, text in files().items()}
    api = documents["v1/openapi.json"]
    for path, methods in api["paths"].items():
        for method, route in methods.items():
            given = route.get("parameters", ())
            needed = _requires(sorted(each["name"] for each in given if each.get("required")))
            yield f"route {method.upper()} {path}", [needed, *(each["name"] for each in given)]
    yield from _fields("body", {"$defs": api["components"]["schemas"]})
    for name, document in documents.items():
        if name.endswith(".schema.json"):
            yield from _fields("message", document)
    yield from _fields("channel", KNOWN.json_schema())
    for model in (coordinator.Config, Settings, Providers):
        yield from _fields("setting", model.model_json_schema())


def present():
    found = {}
    for thing, parts in (*_classes(), *_commands(), *_formats()):
        found.setdefault(thing, set()).update(parts)
    return found


def recorded():
    lines = (line.partition(" | ") for line in RECORD.read_text().splitlines())
    return {thing: set(parts.split()) for thing, _, parts in lines}


def lacking(one, other):
    """What `one` has and `other` does not."""
    found = {thing: parts - other.get(thing, set()) for thing, parts in one.items()}
    return {thing: sorted(parts) for thing, parts in found.items() if parts or thing not in other}


if __name__ == "__main__":
    RECORD.touch()
    was, now = recorded(), present()
    both = {thing: was.get(thing, set()) | now.get(thing, set()) for thing in {*was, *now}}
    RECORD.write_text("".join(f"{t} | {' '.join(sorted(both[t]))}\n" for t in sorted(both)))
