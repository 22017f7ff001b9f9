"""Valid messages to start from: the contract's history, and a declaration that uses every term."""

import json
from functools import cache
from pathlib import Path

import msgpack

from coordinator import SigningKey
from tests.contract.history import history
from tests.fuzz.mutate import Vocabulary
from tests.fuzz.signing import body_of, parts_of
from tests.story import KEYS

SCHEMAS = Path(__file__).parents[2] / "schemas" / "v2"
SECOND, SPARE = (SigningKey.from_seed(bytes([n]) * 32) for n in (9, 10))

DECLARATION = {
    "version": 1,
    "operators": {"default": {"keys": [str(KEYS.operator.public)]}},
    "api_keys": [str(KEYS.api.public)],
    "authorities": {
        "default": {"keys": [str(KEYS.authority.public)], "http": True},
        "other": {"keys": [str(SPARE.public)], "group": "east"},
    },
    "pools": {
        "default": {"enrolment_keys": [str(KEYS.enrolment.public)], "outage_grace_ms": 1000},
        "canary": {"receipts": "waived", "enrolment_keys": [str(SECOND.public)]},
        "solo": {"placement": "dedicated", "standby": True},
        "nodes": {"placement": "node", "remote_fallback": True, "failure_budget": 1},
        "east": {"placement": "gateway-group", "group": "east"},
        "mixed": {"placement": "broker", "broker": "other", "accept_cross_workspace": True},
    },
    "workspaces": {
        "default": {"authority": "default", "namespace_uid": "default", "pool": "default"},
        "small": {
            "authority": "default",
            "namespace_uid": "small",
            "pool": "canary",
            "quota": {"sandboxes": 4, "sessions": 2, "commands_per_second": 5},
        },
    },
}

recorded_history = cache(history)


@cache
def frames(purpose):
    return [
        data for data in recorded_history().frames if msgpack.unpackb(data)["purpose"] == purpose
    ]


@cache
def commands():
    envelopes = map(body_of, frames("commands") + frames("revocations"))
    return [msgpack.unpackb(r["command"]) for body in envelopes for r in body["requests"]]


@cache
def vocabulary():
    words = Vocabulary()
    for path in sorted(SCHEMAS.glob("*.schema.json")):
        words.learn_schema(json.loads(path.read_text()))
    for data in recorded_history().frames + recorded_history().cell.log:
        words.learn(body_of(data))
    for token in recorded_history().tokens.values():
        words.learn(list(parts_of(token)))
    for message in (*commands(), DECLARATION, {"serves": {"workspace": "small", "sandbox": "s0"}}):
        words.learn(message)
    words.learn({"on_behalf_of": KEYS.authority.public.id, "trace": f"00-{1:032}-{1:016}-01"})
    for key in vars(KEYS).values():
        words.learn({"key": key.public.id, "kid": key.public.id})
    return words
