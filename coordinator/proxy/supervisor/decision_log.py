"""Write allow and deny decisions as JSON lines, in the Open Cybersecurity Schema Framework 1.8.0.

A record holds no header, query or body, and its path is the one from before placeholders were
replaced. Records are never dropped. A tenant is slowed if it exceeds its rate, or the writer lags.
"""

import asyncio
import json
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from coordinator import InvalidInput, Session
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.hosts import Destination, as_ip
from coordinator.proxy.policy.rules import Allowed

MAX_QUEUED = 4096
MAX_TEXT_CHARS = 1024
OPEN, REFUSE, OTHER = 1, 5, 99
_METHODS = ("CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT", "TRACE", "PATCH")


class Attempt(NamedTuple):
    """What is known so far of the agent's request."""

    destination: Destination | None = None
    method: str | None = None
    path: str | None = None
    tls: bool = False


def record(session: Session, attempt: Attempt, decision: Allowed | ProxyError) -> bytes:
    denied = isinstance(decision, ProxyError)
    # An endpoint with `enforcement: audit` allows a request that breaks its rules, and says which.
    detail = decision.detail if isinstance(decision, ProxyError) else decision.violation
    event: dict[str, Any] = {
        "category_uid": 4,
        "time": time.time_ns() // 1_000_000,
        "severity_id": 3 if denied else 2 if detail else 1,
        "status_id": 2 if denied else 1,
        "status_code": decision.code if isinstance(decision, ProxyError) else detail and "audit",
        "message": detail and detail[:MAX_TEXT_CHARS],
        "action_id": 2 if denied else 1,
        "action": "Denied" if denied else "Allowed",
        "disposition_id": 2 if denied else 1,
        "firewall_rule": decision.rule and {"name": decision.rule[:MAX_TEXT_CHARS]},
        "metadata": {
            "version": "1.8.0",
            "uid": str(uuid.uuid4()),
            "product": {"name": "sandbox-coordinator"},
            "profiles": ["security_control"],
            "tenant_uid": session.workspace,
        },
        "src_endpoint": {"uid": session.sandbox},
        "unmapped": {
            "generation": session.generation,
            "epoch": session.epoch,
            "replica": session.key.public.id,
            "policy_revision": session.terms.revision.policy_revision,
        },
        **_activity(attempt, denied),
    }
    event["type_uid"] = 100 * event["class_uid"] + event["activity_id"]
    return json.dumps({k: v for k, v in event.items() if v is not None}).encode() + b"\n"


def _activity(attempt: Attempt, denied: bool) -> dict[str, Any]:
    found: dict[str, Any] = {"class_uid": 4001, "activity_id": REFUSE if denied else OPEN}
    if attempt.destination is not None:
        host, port = attempt.destination
        found["dst_endpoint"] = {"ip" if as_ip(host) else "domain": host, "port": port}
    if attempt.method is not None and attempt.path is not None:
        method, scheme = attempt.method.upper(), "https" if attempt.tls else "http"
        request: dict[str, Any] = {"url": {"scheme": scheme, "path": attempt.path[:MAX_TEXT_CHARS]}}
        found |= {"class_uid": 4002, "activity_id": OTHER, "http_request": request}
        found["activity_name"] = method[:MAX_TEXT_CHARS]
        if method in _METHODS:
            found["activity_id"], request["http_method"] = _METHODS.index(method) + 1, method
    return found


class DecisionLog:
    def __init__(self, path: Path | None) -> None:
        """Append to `path`, or to standard output if it is None."""
        self._path, self._queue = path, asyncio.Queue[bytes](MAX_QUEUED)
        self._append(b"")

    async def add(self, line: bytes) -> None:
        await self._queue.put(line)

    async def run(self) -> None:
        """Write queued lines. Raise if that fails, since nothing may be forwarded unlogged."""
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(1) as thread:
            try:
                while True:
                    lines = await self._queue.get() + self._drain()
                    await asyncio.shield(loop.run_in_executor(thread, self._append, lines))
            finally:
                thread.submit(self._append, self._drain())

    def _drain(self) -> bytes:
        return b"".join(self._queue.get_nowait() for _ in range(self._queue.qsize()))

    def _append(self, lines: bytes) -> None:
        """Open the file for each write, so that it can be rotated by renaming it."""
        file: BinaryIO
        try:
            with self._path.open("ab") if self._path else nullcontext(sys.stdout.buffer) as file:
                file.write(lines)
                file.flush()
        except OSError as error:
            raise InvalidInput(f"cannot write the decision log: {error}") from None
