"""The base class of the messages that a worker writes many thousands of times a second.

They are msgspec structs, which are built and encoded several times faster than pydantic models.
Building one checks nothing, so it must be made from values that were checked as input. Decoding
one with `codec.decode` checks it in full, because pydantic reads the same annotations.
"""

import inspect
from collections import namedtuple
from typing import Any, TypeVar, dataclass_transform, get_type_hints

import msgspec
from pydantic import GetCoreSchemaHandler
from pydantic_core import core_schema, to_jsonable_python

T = TypeVar("T")


def written(default: T, name: str | None = None) -> T:
    """Give a field a default that is still written out, under `name` if that is given.

    Only nulls are left out of a message. msgspec omits every default, unless a factory made it.
    """
    return msgspec.field(default_factory=lambda: default, name=name)


class _Meta(msgspec.StructMeta):
    def __new__(cls, name: str, bases: Any, namespace: dict[str, Any], **options: Any) -> Any:
        options |= {"kw_only": True, "gc": False, "omit_defaults": True}
        if "kind" in namespace:
            options |= {"tag_field": "kind", "tag": namespace["kind"]}
        return super().__new__(cls, name, bases, namespace, **options)


@dataclass_transform(kw_only_default=True, frozen_default=True)
class FastStruct(msgspec.Struct, metaclass=_Meta, frozen=True, forbid_unknown_fields=True):
    """An immutable message. One that is a member of a union sets the class attribute `kind`."""

    @classmethod
    def __get_pydantic_core_schema__(
        cls, _source: object, handler: GetCoreSchemaHandler
    ) -> core_schema.CoreSchema:
        config, hints = cls.__struct_config__, get_type_hints(cls, include_extras=True)
        names = {field.encode_name: field.name for field in msgspec.structs.fields(cls)}
        tag = {"kind": config.tag} if config.tag else {}
        fields = {
            name: core_schema.typed_dict_field(core_schema.literal_schema([value]))
            for name, value in tag.items()
        }
        for field in msgspec.structs.fields(cls):
            default = field.default_factory() if callable(field.default_factory) else None
            shown = {} if field.required else {"default": to_jsonable_python(default)}
            fields[field.encode_name] = core_schema.typed_dict_field(
                handler.generate_schema(hints[field.name]),
                required=field.required,
                metadata={"pydantic_js_updates": shown},
            )
        about = {"description": inspect.cleandoc(cls.__doc__)} if cls.__doc__ else {}
        as_map = core_schema.typed_dict_schema(
            fields,
            extra_behavior="forbid" if config.forbid_unknown_fields else "ignore",
            metadata={"pydantic_js_updates": {"title": cls.__name__, **about}},
        )
        renamed = any(stored != name for stored, name in names.items())

        def build(values: dict[str, Any]) -> FastStruct:
            if tag:
                del values["kind"]
            return cls(**({names[k]: v for k, v in values.items()} if renamed else values))

        def dump(value: FastStruct, serialize: core_schema.SerializerFunctionWrapHandler) -> Any:
            return serialize(tag | {stored: getattr(value, name) for stored, name in names.items()})

        return core_schema.no_info_after_validator_function(
            build,
            as_map,
            ref=f"{cls.__module__}.{cls.__name__}",
            serialization=core_schema.wrap_serializer_function_ser_schema(dump, schema=as_map),
        )


class OpenStruct(FastStruct, forbid_unknown_fields=False):
    """A message to a client, which ignores unknown fields so that it can follow a newer worker."""


class Row(msgspec.Struct, array_like=True, frozen=True, gc=False, forbid_unknown_fields=True):
    """An immutable row that is stored as an array. Copying one is far cheaper than a named tuple.

    The garbage collector never visits it, so nothing in it may lead back to it.
    """

    @classmethod
    def __get_pydantic_core_schema__(
        cls, _source: object, handler: GetCoreSchemaHandler
    ) -> core_schema.CoreSchema:
        shape: Any = namedtuple(cls.__name__, cls.__struct_fields__)  # type: ignore[misc]
        shape.__annotations__, shape.__doc__ = get_type_hints(cls, include_extras=True), cls.__doc__
        shape.__module__ = cls.__module__
        fields = msgspec.structs.fields(cls)
        shape._field_defaults = {f.name: f.default for f in fields if not f.required}
        as_tuple = handler.generate_schema(shape)
        return core_schema.no_info_after_validator_function(
            lambda values: cls(*values),
            as_tuple,
            serialization=core_schema.plain_serializer_function_ser_schema(msgspec.structs.astuple),
        )
