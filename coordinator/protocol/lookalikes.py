"""msgspec structs with a model's fields, for the few paths that pydantic would make slow.

A lookalike is built and encoded several times faster than its model, and decodes to the same
model. It checks nothing when it is built, so it is for values that were checked on their way in.
"""

from functools import partial
from operator import attrgetter
from typing import Any, TypeVar, cast

import msgspec
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from coordinator.protocol.values import AboutSandbox

M = TypeVar("M", bound=BaseModel)

_KEY = property(attrgetter("workspace", "sandbox"))


def lookalike(model: type[M], **replaced: Any) -> type[M]:
    """`replaced` gives other types for some fields, which matters only when it is decoded."""
    fields = dict(model.model_fields)
    namespace: dict[str, Any] = {"key": _KEY} if issubclass(model, AboutSandbox) else {}
    options: dict[str, Any] = {"kw_only": True, "forbid_unknown_fields": True, "gc": False}
    if "kind" in fields and not fields["kind"].is_required():
        namespace["kind"] = fields.pop("kind").default
        options |= {"tag": namespace["kind"], "tag_field": "kind"}
    shapes: list[Any] = [
        (name, replaced.get(name, field.annotation), _default(field))
        for name, field in fields.items()
    ]
    made = msgspec.defstruct(
        model.__name__, shapes, namespace=namespace, omit_defaults=True, **options
    )
    return cast(type[M], made)


def _default(field: FieldInfo) -> Any:
    if field.is_required() or field.default is None:
        return msgspec.NODEFAULT if field.is_required() else None
    # Only nulls are left out of a message, and msgspec keeps a default that a factory made.
    return msgspec.field(default_factory=partial(getattr, field, "default"))
