"""The replies that an authority and an operator wait for."""

import asyncio
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import msgpack

from coordinator.errors import InvalidInput, OutcomeUnknown, Refused, TooOld
from coordinator.protocol.commands import Request
from coordinator.protocol.encryption import Cipher
from coordinator.protocol.frames import Purpose
from coordinator.sdk.authority import Authority
from coordinator.sdk.operator import Operator
from coordinator.transport.ports import Topic
from tests.contract.history import history
from tests.fuzz import corpus
from tests.fuzz.connection import connect
from tests.fuzz.harness import target
from tests.fuzz.mutate import pack
from tests.fuzz.signing import body_of, sign_frame
from tests.story import KEYS

CELL_FILE = f"version: 1\napi_keys: ['{KEYS.api.public}']\npools: {{default: {{}}}}\n"
CIPHER = Cipher(KEYS.cell)
MISTAKE = {"reason": "bad_declaration", "detail": "no", "path": ["api_keys", "0"]}


def reply_to(servers, key, **fields):
    """A signed answer to the last command that was sent."""
    envelope = body_of(servers.topics[Topic.COMMANDS, 0].records[-1].value)
    request = Request(**envelope["requests"][0])
    reply = {"digest": request.digest(), "expires_ms": request.expires_ms, **fields}
    body = {"certificate": corpus.recorded_history().tokens["certificate"], "to": key.public.id}
    body |= {"client": envelope["client"], "replies": [reply]}
    return pack(sign_frame(KEYS.cell, Purpose.REPLIES, pack(body)))


async def deliver(servers, data):
    envelope = body_of(servers.topics[Topic.COMMANDS, 0].records[-1].value)
    servers.topics[Topic.REPLIES, envelope["reply_partition"]].append(data, envelope["client"])
    await servers.clock.settle()


@cache
def _readable_replies():
    frames = [data for data in history(level=1).frames if b"replies" in data[:32]]
    return list(map(body_of, frames))


def encrypted(data, key):
    """Return the same frame as level 2 sends it."""
    frame, nonce = msgpack.unpackb(data), bytes(24)
    body = {"certificate": corpus.recorded_history().tokens["certificate"], "cipher": "crypto_box"}
    body |= {"nonce": nonce, "ciphertext": CIPHER.encrypt(key.public.raw, nonce, frame["body"])}
    return pack(sign_frame(KEYS.cell, Purpose.REPLIES, pack(body), v=2))


def _sample_reply(field):
    replies = (reply for body in _readable_replies() for reply in body["replies"])
    return {field: next(reply[field] for reply in replies if field in reply)}


@target(Purpose.REPLIES, rounds=8)
async def replies(fuzz):
    connection, servers = connect(entropy=fuzz.random.randbytes)
    key = KEYS.operator  # no worker is there to mind its role
    authority, operator = Authority([connection], key, "default", 1), Operator(connection, key, 1)
    with TemporaryDirectory() as directory:
        (file := Path(directory) / "cell.yaml").write_text(CELL_FILE)
        calls = (
            (lambda: authority.inspect("box"), _sample_reply("sandbox")),
            (lambda: authority.resume("box"), _sample_reply("refusal")),
            (lambda: operator.cordon("0" * 32), _sample_reply("replica")),
            (operator.describe, _sample_reply("cell")),
            (lambda: operator.apply(file), _sample_reply("changes")),
            (lambda: operator.apply(file), {"refusal": MISTAKE}),
        )
        async with authority._cells.open(), operator._channel.open():
            for call, answer in calls * 2:
                task = asyncio.create_task(call())
                await connection.clock.settle()
                sample = reply_to(servers, key, **answer)
                sample = encrypted(sample, key) if fuzz.random.random() < 0.3 else sample
                given = fuzz.frame(sample, KEYS.cell)
                await deliver(servers, given.data)
                fuzz.record(given, task.done())
                if not task.done():
                    await deliver(servers, sample)
                if isinstance(task.exception(), TooOld):  # the cell's own key has said so
                    return
                if not isinstance(task.exception(), Refused | InvalidInput | OutcomeUnknown):
                    task.result()
