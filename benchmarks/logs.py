"""Long logs, written directly: a worker would take many minutes to decide as much.

The records have the shapes that a worker gives them, which `tests/ops/audit` checks.
"""

import random
from collections.abc import Iterator
from itertools import count, cycle
from typing import Any

import msgpack

from coordinator.engine.log.genesis import Keyring, genesis
from coordinator.engine.rules.rows import short_id
from coordinator.protocol.codec import decode, encode
from coordinator.protocol.frames import Frame, Purpose, sign
from coordinator.protocol.keys import key_id
from coordinator.protocol.levels import LATEST_LEVEL
from coordinator.protocol.records import Claim

Fields = dict[str, Any]

NAME = "default"
REPLICAS = 20
CALLERS = 256
"""Commands to a batch."""
BATCH_MS = 25
LEASE_MS = 14_140
COMMAND_LIFE_MS = 70_000
START_MS = 1_780_000_000_000


def long_name(number: int) -> str:
    """Return a sandbox id that is as long as a UUID."""
    return f"sandbox-{number:028}"


def _admitted(provider_revision: int = 0) -> Fields:
    binding = {"authority": NAME, "namespace_uid": NAME, "pool": NAME}
    revision = {"provider_revision": provider_revision, "config_revision": 0, "auth_epoch": 0}
    return {
        "kind": "sandbox_admitted",
        "generation": "1",
        "binding": {**binding, "receipts": False, "protocol": 1},
        "revision": {"number": 1, "policy_revision": 1, **revision},
    }


class LogGenerator:
    def __init__(self, keys: Keyring, level: int = LATEST_LEVEL) -> None:
        """Only `at_rest` can write a level below the latest."""
        self._keys, self._level, self._random = keys, level, random.Random(0)
        self._replicas = {key_id(raw): raw for raw in map(self._random.randbytes, [32] * REPLICAS)}
        self._directives = dict.fromkeys(self._replicas, 0)
        self._seq = self._now_ms = self._beats = self._deadline_ms = 0
        self._previous = self._claim = b""
        self.events = 0

    def busy(self, sandboxes: int) -> Iterator[bytes]:
        """Admit them, and then suspend and resume each in turn, for ever."""
        yield from self._begin()
        names = [f"sandbox-{number:07}" for number in range(sandboxes)]
        owners = dict(zip(names, cycle(self._replicas), strict=False))
        for epoch in count(1):
            for start in range(0, sandboxes, CALLERS):
                boxes = [{"workspace": NAME, "sandbox": name} for name in names[start:][:CALLERS]]
                held = [{**box, "epoch": epoch, "replica": owners[box["sandbox"]]} for box in boxes]
                if self._deadline_ms - self._now_ms < LEASE_MS - 1500:
                    yield self._batch([{"events": self._renewals(*self._replicas)}])
                if epoch > 1:
                    yield from self._suspend(boxes, [{**one, "epoch": epoch - 1} for one in held])
                yield from self._start(boxes, held, "admit" if epoch == 1 else "resume")

    def idle(self) -> Iterator[bytes]:
        """Yield only heartbeats, each in a batch of its own."""
        yield from self._begin()
        for replica in cycle(self._replicas):
            yield self._batch([{"events": self._renewals(replica)}])

    def at_rest(self, sandboxes: int) -> Iterator[bytes]:
        """Admit and at once suspend them. No two share a key, generation or revision."""
        yield from self._claim_the_log()
        for start in range(0, sandboxes, CALLERS):
            events: list[Fields] = []
            for number in range(start, min(start + CALLERS, sandboxes)):
                box, own = {"workspace": NAME, "sandbox": long_name(number)}, self._random
                run = {"generation": own.randbytes(18).hex(), "runtime_key": own.randbytes(32)}
                events += (
                    box | _admitted(own.getrandbits(64)) | run,
                    box | {"kind": "sandbox_suspended"},
                )
            yield self._batch([{"events": events}], inputs={})

    def _claim_the_log(self) -> Iterator[bytes]:
        keys = self._keys
        first = genesis(keys, NAME, 0, workspace=NAME, pool=NAME, receipts=False, level=self._level)
        term = Claim(incarnation=0, term=1, nonce=bytes(16), worker="benchmark")
        claim = sign(keys.cell, Purpose.CLAIM, NAME, term, self._level)
        self._previous, self._claim = decode(Frame, first).digest, claim.digest
        yield from (first, encode(claim))

    def _begin(self) -> Iterator[bytes]:
        yield from self._claim_the_log()
        keys = self._keys
        terms = {"pool": NAME, "capacity": 1_000_000, "ownership_partition": 0, "protocols": [1]}
        terms |= {"enrolled_by": keys.enrolment.public.id, "deadline_ms": 0, "joined_at_ms": 0}
        joins = [
            {"kind": "replica_joined", "replica": name, "key": raw, "name": name[:8], **terms}
            for name, raw in self._replicas.items()
        ]
        yield self._batch([{"events": joins}])

    def _start(self, boxes: list[Fields], held: list[Fields], command: str) -> Iterator[bytes]:
        started = _admitted() if command == "admit" else {"kind": "sandbox_resumed"}
        reserved = {"kind": "session_reserved", "activate_by_ms": self._now_ms + 3000}
        pairs = zip(boxes, held, strict=True)
        yield self._batch([self._asked(command, b, b | started, h | reserved) for b, h in pairs])
        activated = {"kind": "session_activated", "activated_at_ms": self._now_ms}
        yield self._batch([{"events": [session | activated for session in held]}])
        for session in held:
            self._directives[session["replica"]] += 2

    def _suspend(self, boxes: list[Fields], held: list[Fields]) -> Iterator[bytes]:
        ordered: Fields = {"kind": "release_ordered", "cause": "suspended"}
        ordered["deadline_ms"] = self._deadline_ms
        suspended, pairs = {"kind": "sandbox_suspended"}, zip(boxes, held, strict=True)
        yield self._batch([self._asked("suspend", b, h | ordered, b | suspended) for b, h in pairs])
        for session in held:
            self._directives[session["replica"]] += 1
        applied = [
            {"kind": "directives_applied", "replica": name, "number": self._directives[name]}
            for name in dict.fromkeys(session["replica"] for session in held)
        ]
        released = {"kind": "session_released", "cause": "suspended", "failures": 0}
        yield self._batch([{"events": applied + [session | released for session in held]}])

    def _renewals(self, *replicas: str) -> list[Fields]:
        self._beats, self._deadline_ms = self._beats + 1, self._now_ms + LEASE_MS
        times = {"deadline_ms": self._deadline_ms, "renewed_at_ms": self._now_ms}
        short = [(short_id(name), self._beats, 0, None) for name in replicas]
        return [{"kind": "leases_renewed", **times, "renewals": short}]

    def _asked(self, kind: str, box: Fields, *events: Fields) -> Fields:
        sent_ms = self._now_ms - self._random.randrange(BATCH_MS)
        asked = {"key": self._keys.authority.public.id, "kind": kind, **box}
        randbytes = self._random.randbytes
        asked |= {"command_id": randbytes(16).hex(), "digest": randbytes(32)}
        asked["remember_until_ms"] = START_MS + sent_ms + COMMAND_LIFE_MS
        return {"asked": asked, "events": events}

    def _batch(self, decisions: list[Fields], **replaced: object) -> bytes:
        self._seq, self._now_ms = self._seq + 1, self._now_ms + BATCH_MS
        events = [event for decision in decisions for event in decision["events"]]
        has_changes = any(
            event["kind"] not in ("lease_renewed", "leases_renewed") for event in events
        )
        self.events += sum(len(event.get("renewals", [event])) for event in events)
        now_ms, wall_ms = self._now_ms, START_MS + self._now_ms
        batch = {
            "incarnation": 0,
            "term": 1,
            "claim": self._claim,
            "seq": self._seq,
            "previous": self._previous,
            "time": {"cell_ms": now_ms, "heard_ms": now_ms, "wall_ms": wall_ms, "read_ms": wall_ms},
            "inputs": {"reports": {"offset": self._seq, "checksum": self._random.getrandbits(32)}},
            "decisions": decisions,
            **({"began_ms": wall_ms} if has_changes and self._level >= 2 else {}),
            **replaced,
        }
        key = self._keys.cell
        about = {"v": self._level, "purpose": "batch", "cell": NAME, "key": key.public.raw}
        frame = Frame(**about, body=msgpack.packb(batch), signature=bytes(64))
        self._previous = frame.digest
        return encode(frame.model_copy(update={"signature": key.native.sign(frame.digest)}))
