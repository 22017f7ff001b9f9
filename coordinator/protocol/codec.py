"""Encode messages as msgpack, and decode them with errors that name the field at fault."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, Generic, ParamSpec, TypeVar

import msgpack
import msgspec
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, SchemaSerializer, SchemaValidator

from coordinator.errors import InvalidInput
from coordinator.protocol.fast_structs import FastStruct
from coordinator.protocol.limits import RECORD_LIMITS, Limits, require_complete, require_within
from coordinator.protocol.values import MAX_ENVELOPE_MESSAGES, PATTERNS_IN_WORDS, Incoming

T = TypeVar("T")
Encodable = BaseModel | FastStruct
M = TypeVar("M", bound=Encodable)
P = ParamSpec("P")

MAX_PROBLEMS_NAMED = 3
MAX_PROBLEM_CHARS = 200
MAX_FIELDS = 32
MAX_CONTAINERS = 8 * MAX_ENVELOPE_MESSAGES
"""The most lists and maps in an incoming value. An empty one is a byte, but costs more to build."""
_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict", "deque")


def _unpack_incoming(data: bytes) -> Any:
    if len(data) <= MAX_CONTAINERS:  # too short to hold too many
        return msgpack.unpackb(data, max_array_len=MAX_ENVELOPE_MESSAGES, max_map_len=MAX_FIELDS)
    left = MAX_CONTAINERS

    def count(container: object) -> object:
        nonlocal left
        left -= 1
        if left < 0:
            raise ValueError("too many lists and maps")
        return container

    return msgpack.unpackb(
        data,
        max_array_len=MAX_ENVELOPE_MESSAGES,
        max_map_len=MAX_FIELDS,
        list_hook=count,
        object_hook=count,
    )


def _plain(model: BaseModel) -> Any:
    return model.__pydantic_serializer__.to_python(model, exclude_none=True)


pack: Callable[[object], bytes] = msgspec.msgpack.Encoder(enc_hook=_plain).encode
"""Encode models, structs, rows and plain values, nested in any way."""


def _failing_fast(schema: Any) -> Any:
    """Copy a pydantic schema, so that each collection stops at its first invalid item."""
    if type(schema) in (list, tuple):
        return type(schema)(map(_failing_fast, schema))
    if type(schema) is not dict:
        return schema
    copy = {
        name: part if name == "default" else _failing_fast(part) for name, part in schema.items()
    }
    return copy | {"fail_fast": True} if schema.get("type") in _COLLECTIONS else copy


class Codec(Generic[T]):
    """Encodes and decodes one type. Nesting is bounded by the type, which is never recursive."""

    def __init__(
        self, shape: Any, incoming: bool = False, limits: Limits | None = RECORD_LIMITS
    ) -> None:
        """With `incoming`, apply an envelope's much tighter limits in place of `limits`."""
        self.shape, self._incoming, self._limits = shape, incoming, limits

    @cached_property
    def adapter(self) -> TypeAdapter[T]:
        """The pydantic adapter, built on first use because a CLI call needs few of them."""
        adapter: TypeAdapter[T] = TypeAdapter(self.shape)
        adapter.rebuild()
        return adapter

    @cached_property
    def _validator(self) -> SchemaValidator:
        # Otherwise pydantic reuses each nested model's own validator, which lists every error.
        return SchemaValidator(_failing_fast(self.adapter.core_schema), _use_prebuilt=False)

    @cached_property
    def json(self) -> SchemaSerializer:
        return SchemaSerializer(self.adapter.core_schema, {"ser_json_bytes": "base64"})

    def to_plain(self, value: T) -> Any:
        return self.adapter.serializer.to_python(value, exclude_none=True, by_alias=True)

    def encode(self, value: T) -> bytes:
        return pack(self.to_plain(value))

    def decode(self, data: bytes) -> T:
        try:
            plain = self._unpack(data)
        except (ValueError, TypeError, msgpack.UnpackException):
            raise InvalidInput("not one msgpack value within the limits") from None
        try:
            value: T = self._validator.validate_python(plain)
        except ValidationError as error:
            raise InvalidInput(explain(error)) from None
        return value

    def _unpack(self, data: bytes) -> Any:
        if self._incoming:
            return _unpack_incoming(data)
        if self._limits is None:
            require_complete(data)
            return msgpack.unpackb(data)
        require_within(data, self._limits)
        return msgpack.unpackb(data, max_map_len=self._limits.map_entries)


@cache
def _codec(model: type) -> Codec[Any]:
    return Codec(model, issubclass(model, Incoming), getattr(model, "LIMITS", RECORD_LIMITS))


def encode(value: Encodable) -> bytes:
    return pack(value)


def decode(model: type[M], data: bytes) -> M:
    kind: type = model
    value: M = _codec(kind).decode(data)
    return value


def fast_decoder(model: type[T]) -> msgspec.msgpack.Decoder[T]:
    """Return a decoder for what a trusted key has signed. It checks types, but not ranges."""
    return msgspec.msgpack.Decoder(model, dec_hook=lambda kind, value: kind.model_validate(value))


def as_json(value: Encodable) -> dict[str, Any]:
    """Convert a message to the JSON form that its schema describes, without its null fields."""
    fields: dict[str, Any] = _codec(type(value)).json.to_python(
        value, mode="json", exclude_none=True
    )
    return fields


def peek(data: bytes, field: str) -> str | None:
    """Return one text field of a msgpack map, or None, without building the rest of the map."""
    unpacker = msgpack.Unpacker(max_buffer_size=len(data), max_array_len=0, max_map_len=0)
    with suppress(ValueError, TypeError, msgpack.UnpackException):
        unpacker.feed(data)
        for _ in range(min(unpacker.read_map_header(), MAX_FIELDS)):
            if unpacker.unpack() == field:
                return value if isinstance(value := unpacker.unpack(), str) else None
            unpacker.skip()
    return None


def checked(model: Callable[P, T], *args: P.args, **fields: P.kwargs) -> T:
    """Build a model from a caller's arguments, raising `InvalidInput` for a bad one."""
    try:
        return model(*args, **fields)
    except ValidationError as error:
        raise InvalidInput(explain(error)) from None


def explain(error: ValidationError) -> str:
    """Name the fields at fault, in bounded text that leaves out their values."""
    return explain_all(error.errors(include_url=False, include_input=False))


def explain_all(problems: Sequence[ErrorDetails]) -> str:
    return "; ".join(map(_explain, problems[:MAX_PROBLEMS_NAMED]))


def in_words(problem: ErrorDetails) -> str:
    pattern = problem.get("ctx", {}).get("pattern", "")
    return PATTERNS_IN_WORDS.get(pattern, problem["msg"].removeprefix("Value error, "))


def _explain(problem: ErrorDetails) -> str:
    message = in_words(problem)[:MAX_PROBLEM_CHARS]
    field = ".".join(str(part)[:MAX_PROBLEM_CHARS] for part in problem["loc"])
    return printable(f"{field}: {message}" if field else message)[:MAX_PROBLEM_CHARS]


def printable(text: str) -> str:
    """Escape whatever could move a cursor, break a line or reorder text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
