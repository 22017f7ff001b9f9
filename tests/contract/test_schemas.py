import hashlib
import json
from typing import get_args

import jsonschema
import jwt
import msgpack
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from nacl import public, signing

from coordinator.protocol.codec import as_json, decode
from coordinator.protocol.commands import Command
from coordinator.protocol.directives import Directive
from coordinator.protocol.frames import Frame, Purpose
from coordinator.protocol.reports import Report
from tests.contract.generate import BODIES, LATEST, SCHEMAS, files


def load(name):
    return json.loads((SCHEMAS / LATEST / f"{name}.json").read_text())


def kinds(union):
    return {
        getattr(one, "kind", None) or one.model_fields["kind"].default for one in get_args(union)
    }


def test_the_schemas_and_vectors_have_not_drifted():
    paths = [*(SCHEMAS / LATEST).rglob("*.json"), SCHEMAS / "v1" / "openapi.json"]
    stored = {str(p.relative_to(SCHEMAS)): p.read_text() for p in paths}
    made = files()
    drifted = [name for name in {*stored, *made} if stored.get(name) != made.get(name)]
    assert drifted == [], "if the change is meant and is compatible, run `make schemas`"


def test_every_kind_of_message_has_a_vector():
    frames = set(load("vectors/frames"))
    assert {name.partition("-")[0] for name in frames} == set(Purpose)
    assert {f"reports-{kind}" for kind in kinds(Report)} <= frames
    assert {f"notice-{kind}" for kind in kinds(Directive)} <= frames
    assert set(load("vectors/commands")) == kinds(Command)


@pytest.mark.parametrize("group", ["frames", "commands", "tokens", "statuses"])
def test_each_vector_fits_its_schema(group):
    validators = {}
    for vector in load(f"vectors/{group}").values():
        if (name := vector["schema"]) not in validators:
            jsonschema.Draft202012Validator.check_schema(schema := load(f"{name}.schema"))
            validators[name] = jsonschema.Draft202012Validator(schema)
        validators[name].validate(vector["body"])
        assert not validators[name].is_valid({})


def test_frames_verify_as_the_protocol_page_says_with_none_of_our_code():
    for vector in load("vectors/frames").values():
        frame = msgpack.unpackb(bytes.fromhex(vector["frame"]))
        context = "\0".join(
            ["sandbox-coordinator", str(frame["v"]), frame["purpose"], frame["cell"]]
        )
        digest = hashlib.sha256(context.encode() + b"\0" + frame["key"] + frame["body"]).digest()
        assert digest.hex() == vector["digest"]
        Ed25519PublicKey.from_public_bytes(frame["key"]).verify(frame["signature"], digest)


def test_tokens_verify_with_a_stock_library():
    seeds = {key["id"]: bytes.fromhex(key["seed"]) for key in load("vectors/test-keys").values()}
    tokens = load("vectors/tokens").values()
    for vector in tokens:
        key = Ed25519PrivateKey.from_private_bytes(seeds[vector["kid"]]).public_key()
        options, audience = {"verify_exp": False}, vector["body"]["aud"]
        assert (
            jwt.decode(vector["jwt"], key, ["EdDSA"], options, audience=audience) == vector["body"]
        )
    assert len({vector["body"]["aud"] for vector in tokens}) == len(tokens)
    assert len({jwt.get_unverified_header(vector["jwt"])["typ"] for vector in tokens}) == len(
        tokens
    )


def test_an_encrypted_reply_opens_as_the_protocol_page_says_with_none_of_our_code():
    frame = msgpack.unpackb(bytes.fromhex(load("vectors/frames")["replies-encrypted"]["frame"]))
    body, recipient = msgpack.unpackb(frame["body"]), load("vectors/test-keys")["operator"]
    own = signing.SigningKey(bytes.fromhex(recipient["seed"])).to_curve25519_private_key()
    box = public.Box(own, signing.VerifyKey(frame["key"]).to_curve25519_public_key())
    assert msgpack.unpackb(box.decrypt(body["ciphertext"], body["nonce"]))["to"] == recipient["id"]


def test_the_first_levels_vectors_are_still_read():
    for vector in json.loads((SCHEMAS / "v1/vectors/frames.json").read_text()).values():
        frame = decode(Frame, bytes.fromhex(vector["frame"]))
        body = as_json(frame.read(BODIES[frame.purpose]))
        for status in (reply["sandbox"] for reply in body.get("replies", ()) if "sandbox" in reply):
            added = [status.pop(name) for name in ("rejected", "labels", "suspend_advised")]
            assert added == [False, {}, False]
        assert body == vector["body"]
