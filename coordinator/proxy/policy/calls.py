"""The calls that a body makes in GraphQL, JSON-RPC or MCP, and the rules that match them."""

import json
from collections.abc import Mapping, Sequence
from itertools import count
from types import MappingProxyType
from typing import Any, NamedTuple

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.globs import Glob, StepBudget
from coordinator.proxy.policy.patterns import LooseGlob
from coordinator.proxy.policy.targets import Spelling, fold

MAX_BATCH = 256
MAX_OBJECTS = 20_000
MAX_NAME_CHARS = 256


class Content(NamedTuple):
    """What rules may need of a request, besides its method and target."""

    headers: Mapping[bytes, bytes] = MappingProxyType({})
    """By lower-case name."""
    body: bytes = b""
    upgrades: bool = False
    """Whether it asks for a WebSocket."""


class Call(NamedTuple):
    kind: str
    """A method, or the type of an operation."""
    name: str | None = None
    """The name of a tool or an operation."""
    fields: tuple[str, ...] = ()
    """An operation's root fields."""

    def __str__(self) -> str:
        fields = f"{{{' '.join(self.fields[:8])}}}" if self.fields else None
        return " ".join(filter(None, (self.kind, self.name, fields)))


class AllowCall:
    def __init__(self, name: str, kind: str, names: Sequence[str], fields: Sequence[str]) -> None:
        self.name, self._kind = name, Glob(kind, None)
        self._names, self._fields = ([Glob(text, ".") for text in t] for t in (names, fields))

    def matches(self, call: Call, budget: StepBudget) -> bool:
        def listed(text: str | None, globs: list[Glob]) -> bool:
            return not globs or (text is not None and any(g.matches(text, budget) for g in globs))

        return (
            self._kind.matches(call.kind, budget)
            and listed(call.name, self._names)
            and all(listed(field, self._fields) for field in call.fields)
        )


class DenyCall:
    """It also matches in another letter case, which some servers take for the same name."""

    def __init__(self, name: str, kind: str, names: Sequence[str], fields: Sequence[str]) -> None:
        self.name = name
        self._globs = [[*map(LooseGlob.of_value, texts)] for texts in ([kind], names, fields)]

    def matches(self, call: Call, budget: StepBudget) -> bool:
        parts = [call.kind], [call.name or ""], call.fields
        for globs, texts in zip(self._globs, parts, strict=True):
            budget.spend(len(texts))
            spellings = [Spelling(text, fold(text).strip()) for text in texts]
            if globs and not any(glob.matches(spellings, budget) for glob in globs):
                return False
        return True


def unreadable(why: str) -> ProxyError:
    return ProxyError("policy_denied", f"the request cannot be inspected: {why}")


def media_type(content: Content) -> bytes:
    """Return the body's type, provided that the body is plain UTF-8."""
    kind, *parameters = content.headers.get(b"content-type", b"").lower().split(b";")
    others = {each.replace(b'"', b"").strip() for each in parameters} - {b"", b"charset=utf-8"}
    if others or content.headers.get(b"content-encoding", b"identity").lower() != b"identity":
        raise unreadable("its body must be UTF-8, and not compressed")
    return kind.strip()


def as_text(body: bytes) -> str:
    try:
        return body.decode()
    except UnicodeDecodeError:
        raise unreadable("its body is not UTF-8") from None


def read_json(text: str) -> Any:
    """Parse JSON that has one meaning: parsers disagree about which of two equal keys counts."""
    objects = count(1)

    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if next(objects) > MAX_OBJECTS:
            raise unreadable(f"its JSON has over {MAX_OBJECTS} objects")
        if len(found := dict(pairs)) < len(pairs):
            raise unreadable("its JSON gives a key twice")
        return found

    try:
        return json.loads(text, object_pairs_hook=as_object)
    except (ValueError, RecursionError):
        raise unreadable("it is not JSON") from None


def batch_of(value: Any) -> list[Any]:
    batch = value if isinstance(value, list) else [value]
    if not 0 < len(batch) <= MAX_BATCH:
        raise unreadable(f"a batch has 1 to {MAX_BATCH} calls")
    return batch


def members(value: Any, *names: str) -> dict[str, Any]:
    """Return those of an object's members that rules depend on, apart from nulls.

    Go's decoder and others find a member under any letter case, so other spellings are refused.
    """
    if not isinstance(value, dict):
        raise unreadable("it has another value where a JSON object is needed")
    spelled = {fold(name): name for name in names}
    for key in value:
        if (name := spelled.get(fold(key.partition("\0")[0]), key)) != key:
            raise unreadable(f"it has another spelling of the key {name}")
    return {name: value[name] for name in names if value.get(name) is not None}


def as_name(value: Any, what: str) -> str:
    if not (isinstance(value, str) and 0 < len(value) <= MAX_NAME_CHARS and value.isprintable()):
        raise unreadable(f"its {what} is not 1 to {MAX_NAME_CHARS} printable characters")
    return value
