"""What anyone who controls Redis can make of a pushed message that they have seen."""

from random import Random

import msgpack

from coordinator.protocol.codec import decode
from coordinator.protocol.frames import Frame, frame_digest
from coordinator.protocol.keys import SigningKey, signature_of

STRANGER = SigningKey.from_seed(bytes(32))


def forge(data: bytes, random: Random) -> bytes:
    """Return the message with a bit changed, cut short, renumbered, or signed by another key."""
    at, draw = random.randrange(len(data)), random.random()
    if draw < 0.3:
        return data[:at] + bytes([data[at] ^ 1 << random.randrange(8)]) + data[at + 1 :]
    if draw < 0.4:
        return data[:at]
    frame = dict(decode(Frame, data))
    if "number" in (body := msgpack.unpackb(frame["body"])):
        frame["body"] = msgpack.packb(body | {"number": body["number"] + 1000})
    if draw < 0.7 and "number" in body:
        return bytes(msgpack.packb(frame))
    frame["key"] = STRANGER.public.raw
    signed = frame_digest(*(frame[name] for name in ("v", "purpose", "cell", "key", "body")))
    return bytes(msgpack.packb(frame | {"signature": signature_of(STRANGER, signed)}))
