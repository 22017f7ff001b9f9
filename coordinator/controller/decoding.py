"""Decode the API server's answers, in which any tenant can put an object of any depth."""

import re
from typing import TypeVar

import msgspec

T = TypeVar("T")

MAX_DEPTH = 64
"""Nothing that the controller can use is deeper."""
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"|([\[{])|([\]}])')


def decode(data: bytes | msgspec.Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except RecursionError:
        return msgspec.json.decode(_pruned(bytes(data)), type=kind)


def _pruned(data: bytes) -> bytes:
    """Put null in place of each array or object that is too deep."""
    kept, start, depth = [], 0, 0
    for found in _STRING_OR_BRACKET.finditer(data):
        if found[1] and (depth := depth + 1) == MAX_DEPTH + 1:
            kept += [data[start : found.start()], b"null"]
        elif found[2] and (depth := depth - 1) == MAX_DEPTH:
            start = found.end()
    return b"".join([*kept, data[start:]])
