"""Bounds on what a msgpack value may hold, checked before any of it is built.

A limit in bytes is not enough: an empty map is one byte to send, and 500 to hold as a model.
"""

from typing import NamedTuple

import msgpack
import msgspec

_MAPS = bytes([*range(0x80, 0x90), 0xDE, 0xDF])
_LISTS = bytes([*range(0x90, 0xA0), 0xDC, 0xDD])
_NEITHER = bytes(set(range(256)) - {*_MAPS, *_LISTS})
_SHORT_BYTES = 1024


class Limits(NamedTuple):
    containers: int
    """Lists and maps, in all."""
    items: int
    """Items of lists and entries of maps, in all."""
    map_entries: int
    """The most in any one map. Validation reports every unknown field, which takes time for
    each."""


RECORD_LIMITS = Limits(containers=200_000, items=1_000_000, map_entries=256)
"""The largest batch, with 3 MiB of declared changes and 20,000 replicas ending, has fewer."""


def require_complete(data: bytes) -> None:
    """Raise `ValueError` unless `data` is one complete value.

    msgpack allocates a list as soon as it reads the list's length, even if no item follows.
    """
    if len(data) > _SHORT_BYTES:
        try:
            msgspec.msgpack.decode(data, type=msgspec.Raw)
        except (msgspec.DecodeError, RecursionError):
            raise ValueError("it is not one msgpack value") from None


def require_within(data: bytes, limits: Limits) -> None:
    """Raise `ValueError` if `data` is incomplete, or holds too many containers or items."""
    require_complete(data)
    # Each item takes a byte, and each container a marker byte, so most values need no walk.
    if len(data) <= limits.items and (
        len(data) <= limits.containers or len(data.translate(None, _NEITHER)) <= limits.containers
    ):
        return
    unpacker = msgpack.Unpacker(max_buffer_size=len(data))
    unpacker.feed(data)
    containers = items = 0
    while (position := unpacker.tell()) < len(data):
        if (marker := data[position]) in _NEITHER:
            unpacker.skip()
            continue
        items += unpacker.read_map_header() if marker in _MAPS else unpacker.read_array_header()
        containers += 1
        if containers > limits.containers or items > limits.items:
            raise ValueError("it holds too many values")
