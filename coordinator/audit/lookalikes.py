"""Reading a batch several times faster, for a replay that shows no event to anyone.

Building pydantic models is a third of a replay. So each model of a batch gets a msgspec struct with
the same fields, made here from the model. Names, types and vocabularies are checked. Ranges and
patterns are not, as the worker checked them before it signed.
"""

from functools import cache
from operator import attrgetter
from typing import Any, Union, cast

import msgspec
from pydantic import BaseModel, ValidationError

from coordinator.crypto.frames import VERSION, Frame
from coordinator.model.events import Event
from coordinator.model.records import Asked, Batch, Decision
from coordinator.model.values import AboutSandbox

_KEY = property(attrgetter("workspace", "sandbox"))


def _lookalike(model: type[BaseModel], **replaced: Any) -> Any:
    fields = dict(model.model_fields)
    namespace: dict[str, Any] = {"key": _KEY} if issubclass(model, AboutSandbox) else {}
    tagged: dict[str, Any] = {}
    if "kind" in fields and not fields["kind"].is_required():
        namespace["kind"] = fields.pop("kind").default
        tagged = {"tag": namespace["kind"], "tag_field": "kind"}
    shapes: list[Any] = [
        (
            name,
            replaced.get(name, field.annotation),
            *([] if field.is_required() else [field.default]),
        )
        for name, field in fields.items()
    ]
    options = {"kw_only": True, "forbid_unknown_fields": True, "gc": False, **tagged}
    return msgspec.defstruct(model.__name__, shapes, namespace=namespace, **options)


def _as_a_model(model: type[BaseModel], value: object) -> BaseModel:
    """The small models that the state keeps are real ones."""
    return model.model_validate(value)


@cache
def _decoder() -> msgspec.msgpack.Decoder[Any]:
    many: Any = tuple
    events = many[Union[tuple(map(_lookalike, Event.__args__))], ...]  # noqa: UP007
    decision = _lookalike(Decision, asked=_lookalike(Asked) | None, events=events)
    return msgspec.msgpack.Decoder(
        _lookalike(Batch, decisions=many[decision, ...]), dec_hook=_as_a_model
    )


def read_batch(frame: Frame) -> Batch:
    """What it cannot read goes to the models, which say why."""
    try:
        if frame.v == VERSION:
            return cast(Batch, _decoder().decode(frame.body))
    except (msgspec.MsgspecError, ValidationError, UnicodeDecodeError, RecursionError):
        pass
    return frame.read(Batch)
