"""List what the user docs promise. `make schemas` adds to the record, and never removes from it.

Stored and wire formats are not listed, because the golden files and schemas guard them.

Each line of the record is one thing, and then its parts. What a caller must give is a single part,
so that a new required argument or field shows as the loss of the old one.
"""

import inspect
import json
import re
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import get_args

import click
from opentelemetry.metrics import Counter
from pydantic import BaseModel

import coordinator
from coordinator.chaos import fixtures
from coordinator.chaos.real.lab import Lab
from coordinator.cli import coordinator as root_command
from coordinator.cli import load_command
from coordinator.protocol.declaration import Declaration
from coordinator.proxy.credentials.providers import Providers
from coordinator.proxy.policy.matchers import RULE_LISTS
from coordinator.proxy.policy.schema import PolicyFile
from coordinator.proxy.supervisor.settings import Settings
from coordinator.telemetry.instrumentation import meter
from coordinator.testing import MemoryCell
from tests.contract.generate import files

ROOT = Path(__file__).parents[2]
RECORD = Path(__file__).with_name("surface.txt")
CONSTRUCTED_BY_USERS = ("Fence", "MemoryCell")
"""The other classes come from `connect`, `load` or `generate`, or are given to the caller."""
KEY_INTERNALS = {"from_seed", "native", "raw", "verifies"}


def _requires(names):
    return f"requires({','.join(names)})"


def _signature(function):
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    needed = [p.name for p in given if p.default is p.empty and "VAR" not in p.kind.name]
    yield _requires(needed)
    yield "awaited" if inspect.iscoroutinefunction(function) else "called"
    for place, each in enumerate(given):
        if each.kind is each.VAR_KEYWORD and get_args(each.annotation):  # an unpacked TypedDict
            yield from get_args(each.annotation)[0].__annotations__
            continue
        name = f"{place}:{each.name}" if each.kind is each.POSITIONAL_OR_KEYWORD else each.name
        yield name if each.default is each.empty else f"{name}={each.default!r}".replace(" ", "")


def _classes():
    for kind in (*(getattr(coordinator, name) for name in coordinator.__all__), MemoryCell, Lab):
        if inspect.isfunction(kind):
            yield f"call {kind.__name__}", _signature(kind)
            continue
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
        members -= KEY_INTERNALS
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


def _names_in(shape):
    return [_requires(sorted(shape.get("required", ()))), *shape["properties"]]


def _api():
    api = json.loads(files()["v1/openapi.json"])
    for path, methods in api["paths"].items():
        for method, route in methods.items():
            given = route.get("parameters", ())
            needed = _requires(sorted(each["name"] for each in given if each.get("required")))
            yield f"route {method.upper()} {path}", [needed, *(each["name"] for each in given)]
    for name, shape in api["components"]["schemas"].items():
        yield f"body {name}", shape.get("enum") or _names_in(shape)


def _keys(path, shape, schema):
    """Walk a JSON Schema. Keys are named by their paths, which users see, and not by class."""
    if not isinstance(shape, dict):
        return
    if "$ref" in shape:
        _, section, name = shape["$ref"].split("/")
        yield from _keys(path, schema[section][name], schema)
    if "properties" in shape:
        yield f"file {path}", _names_in(shape)
    if choices := shape.get("enum") or ("const" in shape and [shape["const"]]):
        yield f"file {path}", [f"={choice}" for choice in choices]
    for name, inner in shape.get("properties", {}).items():
        yield from _keys(f"{path}/{name}", inner, schema)
    entries = shape.get("items"), shape.get("additionalProperties")
    for inner in (*entries, *shape.get("patternProperties", {}).values()):
        yield from _keys(f"{path}/*", inner, schema)
    for inner in (*shape.get("anyOf", ()), *shape.get("oneOf", ()), *shape.get("allOf", ())):
        yield from _keys(path, inner, schema)


def _files():
    models = {
        "coordinator.toml": coordinator.Config,
        "cell.yaml": Declaration,
        "policy.yaml": PolicyFile,
        "supervisor.yaml": Settings,
        "credentials.yaml": Providers,
    }
    schemas = {name: model.model_json_schema() for name, model in models.items()}
    schemas["values.yaml"] = json.loads((ROOT / "deploy/chart/values.schema.json").read_text())
    for protocol, lists in RULE_LISTS.items():  # an endpoint's protocol decides the form of a rule
        for field, adapter in lists.items():
            name = f"policy.yaml/network_policies/*/endpoints/*/{field}"
            schemas[name if protocol == "rest" else f"{name}({protocol})"] = adapter.json_schema()
    for name, schema in schemas.items():
        yield from _keys(name, schema, schema)


def _metrics():
    """Name each instrument as Prometheus shows it."""
    import_module("coordinator.worker.metrics")
    import_module("coordinator.controller.api_server")
    for instrument in meter._instruments:
        unit = {"": "", "s": "_seconds"}[instrument._unit]
        total = "_total" if isinstance(instrument, Counter) else ""
        yield f"metric {instrument._name.replace('.', '_')}{unit}{total}", []


def _plugin():
    yield f"plugin {fixtures.__name__}", fixtures.__all__
    options = inspect.signature(fixtures._lab).parameters.values()
    yield "marker lab", [f"{p.name}={p.default}" for p in options if p.kind is p.KEYWORD_ONLY]


def present():
    found = {}
    for thing, parts in (*_classes(), *_commands(), *_api(), *_files(), *_metrics(), *_plugin()):
        found.setdefault(thing, set()).update(parts)
    return found


def recorded():
    lines = (line.partition(" |") for line in RECORD.read_text().splitlines())
    return {thing: set(parts.split()) for thing, _, parts in lines}


def lacking(one, other):
    """What `one` has and `other` does not."""
    found = {thing: parts - other.get(thing, set()) for thing, parts in one.items()}
    return {thing: sorted(parts) for thing, parts in found.items() if parts or thing not in other}


if __name__ == "__main__":
    RECORD.touch()
    was, now = recorded(), present()
    both = {thing: was.get(thing, set()) | now.get(thing, set()) for thing in {*was, *now}}
    RECORD.write_text("".join(" ".join([t, "|", *sorted(both[t])]) + "\n" for t in sorted(both)))
