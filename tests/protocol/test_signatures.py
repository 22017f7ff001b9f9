"""Which signatures and tokens are accepted, next to OpenSSL and PyJWT."""

import json
from base64 import urlsafe_b64encode

import jwt
import pytest

from coordinator import InvalidInput
from coordinator.protocol import tokens
from coordinator.protocol.claims import Bearer
from coordinator.protocol.frames import Frame, Purpose
from coordinator.protocol.keys import signature_of
from tests.story import KEYS

KEY, CLAIMS = KEYS.authority, Bearer(cell="default", exp=2**40)
GOOD = tokens.issue(KEY, CLAIMS)
HEADER, PAYLOAD, SIGNATURE = GOOD.split(".")


def part(data):
    return urlsafe_b64encode(data).decode().rstrip("=")


def signed(**header):
    text = f"{part(json.dumps({'typ': Bearer.TYPE, **header}).encode())}.{PAYLOAD}"
    return f"{text}.{part(KEY.native.sign(text.encode()))}"


@pytest.mark.parametrize("message", [b"", b"x" * 5000])
def test_libsodium_signs_with_the_same_bytes_as_openssl(message):
    assert signature_of(KEY, message) == KEY.native.sign(message)


def test_whatever_the_logs_readers_check_is_judged_as_openssl_judges_it():
    """The neutral point, as a key, has a signature that OpenSSL accepts and libsodium does not."""
    neutral = b"\1" + bytes(31)
    fields = {"v": 1, "cell": "default", "key": neutral, "signature": neutral + bytes(32)}
    accepted = {each for each in Purpose if Frame(purpose=each, body=b"", **fields).authentic()}
    assert accepted == {"genesis", "recovery", "claim", "batch", "head", "snapshot"}


def test_tokens_pass_to_and_from_pyjwt():
    claims = CLAIMS.model_dump()
    assert jwt.decode(GOOD, KEY.public.native, ["EdDSA"], audience=CLAIMS.aud) == claims
    theirs = jwt.encode(claims, KEY.native, "EdDSA", {"typ": Bearer.TYPE})
    for token in (theirs, f"{GOOD}==", signed(alg="EdDSA")):
        assert tokens.verify(Bearer, token, KEY.public) == CLAIMS


@pytest.mark.parametrize(
    "token",
    [
        *(signed(), signed(alg="none"), signed(alg="HS256"), signed(alg=["EdDSA"])),
        *(signed(alg="EdDSA", crit=["exp"]), signed(alg="EdDSA", b64=False)),
        *(signed(alg="EdDSA", typ="JWT"), tokens.issue(KEYS.operator, CLAIMS)),
        *(f"{HEADER}.{PAYLOAD}", f"{HEADER}.{PAYLOAD}.", f"{GOOD}.", f"{GOOD}\n", f"{GOOD}\ud800"),
        *(f"{part(b'[]')}.{PAYLOAD}.{SIGNATURE}", f"{part(b'[' * 9000)}.{PAYLOAD}.{SIGNATURE}"),
        f"{HEADER}.{part(b'{}')}.{SIGNATURE}",
        f"{HEADER}.{PAYLOAD}.{SIGNATURE[:-2]}",
        *(f"{GOOD}=", f"{GOOD}==="),
    ],
    ids=range(19),
)
def test_any_other_token_is_refused(token):
    with pytest.raises(InvalidInput):
        tokens.verify(Bearer, token, KEY.public)
