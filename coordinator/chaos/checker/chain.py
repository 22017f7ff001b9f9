"""A second implementation of the rule that accepts log records, on plain msgpack."""

import hashlib
from collections import Counter
from typing import Any, NamedTuple

import msgpack
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from coordinator.chaos.checker.history import History, LogRecord

Fields = dict[str, Any]
_CLOCKS = "wall_ms", "heard_ms"


class BrokenLog(Exception):
    pass


class SignedFrame(NamedTuple):
    purpose: str
    key: bytes
    digest: bytes
    body: Fields
    level: int


class AcceptedBatch(NamedTuple):
    seq: int
    landed: float
    decisions: list[Fields]
    wall_ms: int = 0
    level: int = 1
    """The format level that its frame states."""
    connected_ms: int = 0


def key_id(raw: bytes) -> str:
    return hashlib.sha256(raw).hexdigest()[:32]


def open_frame(data: bytes, cell: str) -> SignedFrame | None:
    """Return None unless `data` is a frame for this cell, signed by the key that it names."""
    try:
        frame = msgpack.unpackb(data)
        context = f"sandbox-coordinator\0{frame['v']}\0{frame['purpose']}\0{cell}\0".encode()
        digest = hashlib.sha256(context + frame["key"] + frame["body"]).digest()
        Ed25519PublicKey.from_public_bytes(frame["key"]).verify(frame["signature"], digest)
        body = msgpack.unpackb(frame["body"])
        return SignedFrame(frame["purpose"], frame["key"], digest, body, frame["v"])
    except (ValueError, TypeError, KeyError, msgpack.UnpackException, InvalidSignature):
        return None


class ReferenceReader:
    def __init__(self, history: History) -> None:
        self._history = history
        self._term, self._claim = 0, b""
        self.hashes: list[bytes] = []
        self.writers: dict[str, bytes] = {}
        self.counts: Counter[str] = Counter()

    def read(self, record: LogRecord) -> AcceptedBatch | None:
        """Read the next record, and return its batch if the log accepts it."""
        signed = open_frame(record.data, self._history.cell)
        if signed is None or (decisions := self._decisions(record.offset, signed)) is None:
            return None
        self.hashes.append(signed.digest)
        self._note_keys(decisions)
        wall_ms, connected_ms = (signed.body.get("time", {}).get(name, 0) for name in _CLOCKS)
        seq = len(self.hashes) - 1
        return AcceptedBatch(seq, record.landed, decisions, wall_ms, signed.level, connected_ms)

    def _decisions(self, offset: int, signed: SignedFrame) -> list[Fields] | None:
        body = signed.body
        if not self.hashes:
            first = (signed.purpose, signed.key) == ("genesis", self._history.root)
            return [{"events": body["events"]}] if first else None
        if key_id(signed.key) not in self.writers or signed.purpose not in ("claim", "batch"):
            self.counts["foreign record"] += 1
        elif signed.purpose == "claim" and body["term"] > self._term:
            self._term, self._claim = body["term"], signed.digest
            self.counts["claim"] += 1
        elif signed.purpose == "claim":
            self.counts["losing claim"] += 1
        elif body["term"] > self._term:
            raise BrokenLog(f"offset {offset}: the claim on term {body['term']} is missing")
        elif body["claim"] != self._claim:
            self.counts["batch of a sealed term"] += 1
        elif body["seq"] < len(self.hashes):
            self.counts["repeated batch"] += 1
        elif (body["seq"], body["previous"]) != (len(self.hashes), self.hashes[-1]):
            raise BrokenLog(f"offset {offset}: batch {body['seq']} does not extend the chain")
        else:
            return list(body["decisions"])
        return None

    def _note_keys(self, decisions: list[Fields]) -> None:
        for event in (event for decision in decisions for event in decision["events"]):
            if event["kind"] == "key_added" and event["role"] == "cell":
                self.writers[key_id(event["key"])] = event["key"]
            elif event["kind"] == "key_revoked":
                self.writers.pop(event["key"], None)
