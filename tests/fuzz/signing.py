"""Mutate a frame or a token, and then sign it again or leave it a forgery.

The layouts repeat docs/reference/protocol.md, because the product's own encoders refuse
most of what is made here.
"""

import base64
import hashlib
import json
from typing import NamedTuple

import msgpack

from coordinator import SigningKey
from tests.fuzz.mutate import dump, pack

STRANGER = SigningKey.from_seed(bytes([99]) * 32)
SIGNED_AGAIN = 0.75


class Input(NamedTuple):
    data: object
    kind: str | None = None
    """The purpose or the `typ` of the sample, if that was signed."""
    signature: bytes | None = None
    """Present when the sample's own key has signed the result."""
    forged: bool = False
    """No key that the receiver trusts has signed this."""


def sign_frame(key, purpose, body, cell="default", v=1):
    start = f"sandbox-coordinator\0{v}\0{purpose}\0{cell}\0".encode(errors="surrogatepass")
    signature = key.native.sign(hashlib.sha256(start + key.public.raw + body).digest())
    fields = {"v": v, "purpose": str(purpose), "cell": cell, "key": key.public.raw}
    return {**fields, "body": body, "signature": signature}


def body_of(frame):
    return msgpack.unpackb(msgpack.unpackb(frame)["body"])


def parts_of(token):
    header, claims, _ = token.split(".")
    return json.loads(_from_base64(header)), json.loads(_from_base64(claims))


def frame(random, mutate, sample, key):
    old = msgpack.unpackb(sample)
    kind, body = old["purpose"], msgpack.unpackb(old["body"])
    if random.random() < SIGNED_AGAIN:
        if random.random() < 0.9:
            new = sign_frame(key, kind, mutate.encoded(body))
        else:
            purpose = random.choice((kind, "batch", "claim", "notice", mutate.text(kind)))
            cell, v = random.choice((("other", 1), ("default", 3), ("default", 1)))
            new = sign_frame(key, purpose, old["body"], cell, v)
        return Input(pack(new), kind, new["signature"])
    match random.randrange(4):
        case 0:
            data = pack({**old, "body": mutate.encoded(body)})
        case 1:
            data = pack(sign_frame(STRANGER, kind, mutate.encoded(body)))
        case 2:
            data = pack({**sign_frame(STRANGER, kind, old["body"]), "key": old["key"]})
        case _:
            data = mutate.encoded(old)
    try:
        forged = msgpack.unpackb(data) != old
    except (ValueError, TypeError):
        forged = True
    return Input(data, kind, forged=forged)


def token(random, mutate, sample, key):
    header, claims = parts_of(sample)
    kind, parts = header["typ"], sample.split(".")
    if random.random() < 0.3:
        parts[0] = _to_base64(mutate.encoded(header, dump))
    else:
        parts[1] = _to_base64(mutate.encoded(claims, dump))
    signed = ".".join(parts[:2])
    if random.random() < SIGNED_AGAIN:
        signature = key.native.sign(signed.encode())
        return Input(f"{signed}.{_to_base64(signature)}", kind, signature)
    unsigned = _to_base64(dump({**header, "alg": "none"}))
    data = random.choice(
        (
            ".".join(parts),
            f"{signed}.{_to_base64(STRANGER.native.sign(signed.encode()))}",
            f"{unsigned}.{parts[1]}.",
            mutate.mutate_bytes(sample.encode()).decode("latin-1"),
            mutate.text(sample),
        )
    )
    # Padding, and the spare bits of the last character, spell the same signature in other ways.
    return Input(data, kind, forged=data.strip().rstrip("=")[:-1] != sample[:-1])


def _to_base64(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def _from_base64(text):
    return base64.urlsafe_b64decode(text + "==")
