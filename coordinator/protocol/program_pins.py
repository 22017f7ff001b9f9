"""The hash that each of a sandbox's programs had at its first use, in a compact form.

A pin is a short hash of the program's path, and then the start of its file's SHA-256. Two paths
with one short hash can only deny each other.
"""

from typing import Annotated

from pydantic import Field

from coordinator.protocol.values import Bytes, digest_of

PATH_BYTES, PIN_BYTES, MAX_PROGRAM_PINS = 8, 28, 256

ProgramPin = Annotated[Bytes, Field(min_length=PIN_BYTES, max_length=PIN_BYTES)]
ProgramPins = Annotated[Bytes, Field(max_length=PIN_BYTES * MAX_PROGRAM_PINS)]
"""Pins, one after another."""


def pin_of(path: str, sha256: bytes) -> bytes:
    return (digest_of(path.encode(errors="surrogatepass"))[:PATH_BYTES] + sha256)[:PIN_BYTES]


def agrees(pins: bytes, pin: bytes) -> bool | None:
    """Say whether `pins` has this one. Return None if its path has none, and there is room."""
    for at in range(0, len(pins), PIN_BYTES):
        if pins.startswith(pin[:PATH_BYTES], at):
            return pins.startswith(pin, at)
    return None if len(pins) < PIN_BYTES * MAX_PROGRAM_PINS else False
