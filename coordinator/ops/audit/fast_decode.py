"""Reading a batch several times faster, for a replay that shows no event to anyone.

Building pydantic models is a third of a replay. So a batch is read into lookalikes, which check
names, types and vocabularies. The worker checked ranges and patterns before it signed.
"""

from functools import cache
from typing import Any, Union, cast

import msgspec
from pydantic import BaseModel

from coordinator.protocol.events import Event
from coordinator.protocol.frames import VERSION, Frame
from coordinator.protocol.limits import RECORD_LIMITS, require_within
from coordinator.protocol.lookalikes import lookalike
from coordinator.protocol.records import Batch, Decision, RequestInfo


def _as_a_model(model: type[BaseModel], value: object) -> BaseModel:
    """The small models that the state keeps are real ones."""
    return model.model_validate(value)


@cache
def _decoder() -> msgspec.msgpack.Decoder[Any]:
    many: Any = tuple
    events = many[Union[tuple(map(lookalike, Event.__args__))], ...]  # noqa: UP007
    decision = lookalike(Decision, asked=lookalike(RequestInfo) | None, events=events)
    return msgspec.msgpack.Decoder(
        lookalike(Batch, decisions=many[decision, ...]), dec_hook=_as_a_model
    )


def read_batch(frame: Frame) -> Batch:
    """What it cannot read goes to the models, which say why."""
    try:
        if frame.v == VERSION:
            require_within(frame.body, RECORD_LIMITS)
            return cast(Batch, _decoder().decode(frame.body))
    except (msgspec.MsgspecError, ValueError, RecursionError):
        pass
    return frame.read(Batch)
