"""Write allow and deny decisions as JSON lines, in the Open Cybersecurity Schema Framework 1.8.0.

Each goes to a file or to standard output, and to the audit's topic. A record holds no header, query
or body, and its path is the one from before placeholders were replaced. Records are never dropped.
A tenant is slowed if it exceeds its rate, or a writer lags.
"""

import asyncio
import fcntl
import json
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import msgspec

from coordinator import InvalidInput, Session
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.hosts import Destination, as_ip
from coordinator.proxy.policy.routes import Allowed
from coordinator.proxy.wire.messages import Opened, Program, Refusals

MAX_QUEUED = 4096
MAX_TEXT_CHARS = 1024
RECORD_BYTES = 800
"""About what a record takes, apart from its path."""
WRITE_EVERY_S = 0.1
DNS_PORT = 53
"""What a refused lookup of a name is recorded with."""
OPEN, CLOSE, REFUSE, OTHER = 1, 2, 5, 99

_METHODS = ("CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT", "TRACE", "PATCH")
_ACTIVITIES = {method: number for number, method in enumerate(_METHODS, 1)}
_PRODUCT = {"name": "sandbox-coordinator"}


class Attempt:
    """What is known so far of one request or tunnel."""

    method: str | None = None
    path = ""
    tls = False
    decision: Allowed | None = None
    status: int | None = None
    bytes_sent = bytes_received = 0
    providers: tuple[str, ...] = ()
    middlewares: tuple[str, ...] = ()
    """What each middleware did, other than pass it on."""
    first_record: str | None = None
    failure: ProxyError | None = None
    """Why an allowed attempt did not succeed."""
    caller: str | None = None
    """The id of the key that connects into the sandbox."""
    command: str | None = None
    """The program that the caller runs. Its arguments may hold secrets."""

    def __init__(
        self, session: Session, destination: Destination | None, opened: Opened | None = None
    ) -> None:
        self.session, self.destination, self.opened = session, destination, opened

    @property
    def program(self) -> Program | None:
        return self.opened.program if self.opened else None


class RecordTopic(Protocol):
    def recording(self, session: Session) -> AbstractContextManager[None]: ...

    def add(self, session: Session, line: bytes) -> None: ...

    async def wait_for_room(self, workspace: str) -> None: ...


class DecisionLog:
    def __init__(self, path: Path | None, topic: RecordTopic | None = None) -> None:
        """Append to `path`, or to standard output if it is None."""
        self._path, self._topic = path, topic
        self._lines: list[bytes] = []
        self._unrecorded: dict[Attempt, float] = {}
        self._has_work, self._written = asyncio.Event(), asyncio.Event()
        self._uid_prefix, self._uids = str(uuid.uuid4())[:24], count()
        self._append(b"")

    def recording(self, session: Session) -> AbstractContextManager[None]:
        return self._topic.recording(session) if self._topic and session.grant else nullcontext()

    async def wait_for_room(self, workspace: str) -> None:
        if self._topic is not None:
            await self._topic.wait_for_room(workspace)
        while len(self._lines) >= MAX_QUEUED:
            self._written.clear()
            await self._written.wait()

    def allowed(self, attempt: Attempt, decision: Allowed) -> None:
        """Note an allow. One that has not `ended` within two writes gets a record of its start."""
        attempt.decision, self._unrecorded[attempt] = decision, time.monotonic()
        self._has_work.set()

    def ended(self, attempt: Attempt) -> None:
        """Record how an allowed attempt went. Any other is ignored."""
        if (decision := attempt.decision) is not None:
            self._unrecorded.pop(attempt, None)
            self._add(attempt, decision, ended=True)
            attempt.decision = None

    def denied(self, attempt: Attempt, refusal: ProxyError) -> None:
        self._add(attempt, refusal, ended=False)

    def refused_by_runtime(self, session: Session, refusals: Refusals) -> None:
        """Record the connections that got a 503 while the sandbox had no owner."""
        why = f"its runtime reports that it refused {refusals.count} connections, with no owner"
        times = {"start_time": refusals.first_ms, "end_time": refusals.last_ms}
        self._add(
            Attempt(session, None),
            ProxyError("no_owner", why),
            False,
            count=refusals.count,
            **times,
        )

    async def run(self) -> None:
        """Write queued lines. Raise if that fails, since nothing may be forwarded unlogged."""
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(1) as thread:
            try:
                while await self._has_work.wait():
                    before = time.monotonic()
                    await asyncio.sleep(WRITE_EVERY_S)
                    lines = self.take(before)
                    await asyncio.shield(loop.run_in_executor(thread, self._append, lines))
            finally:
                thread.submit(self._append, self.take(time.monotonic()))

    def take(self, allowed_before: float) -> bytes:
        """Return the lines to write, with the start of each attempt that is that old."""
        for attempt, at in list(self._unrecorded.items()):
            if at <= allowed_before and attempt.decision is not None:
                del self._unrecorded[attempt]
                self._add(attempt, attempt.decision, ended=False)
        if not self._unrecorded:
            self._has_work.clear()
        lines, self._lines = self._lines, []
        self._written.set()
        return b"".join(lines)

    def _add(
        self, attempt: Attempt, decision: Allowed | ProxyError, ended: bool, **more: int
    ) -> None:
        uid = f"{self._uid_prefix}{next(self._uids):012x}"
        attempt.first_record = attempt.first_record or uid
        event = _record(attempt, decision, ended, uid)
        event.update(more)
        if not (line := msgspec.json.encode(event)).isascii():
            line = json.dumps(event).encode()  # which escapes what a terminal could act on
        self._lines.append(line := line + b"\n")
        if self._topic is not None:
            self._topic.add(attempt.session, line)
        self._has_work.set()

    def _append(self, lines: bytes) -> None:
        """Open the file for each write, so that it can be rotated by renaming it."""
        file: BinaryIO
        try:
            with self._path.open("ab") if self._path else nullcontext(sys.stdout.buffer) as file:
                _lock(file, fcntl.LOCK_EX)
                file.write(lines)
                file.flush()
                _lock(file, fcntl.LOCK_UN)
        except OSError as error:
            raise InvalidInput(f"cannot write the decision log: {error}") from None


def _lock(file: BinaryIO, operation: int) -> None:
    """Keep the lines of several processes apart, wherever the file has locks."""
    with suppress(OSError):
        fcntl.lockf(file, operation)


def _record(
    attempt: Attempt, decision: Allowed | ProxyError, ended: bool, uid: str
) -> dict[str, Any]:
    session, denied = attempt.session, isinstance(decision, ProxyError)
    # An endpoint with `enforcement: audit` allows a request that breaks its rules, and says which.
    detail = decision.detail if isinstance(decision, ProxyError) else decision.violation
    is_later = attempt.first_record != uid
    own: dict[str, Any] = {
        "generation": session.generation,
        "epoch": session.epoch,
        "replica": session.key.public.id,
        "policy_revision": session.terms.revision.policy_revision,
    }
    event: dict[str, Any] = {
        "category_uid": 4,
        "class_uid": 4001,
        "activity_id": REFUSE if denied else CLOSE if ended and is_later else OPEN,
        "time": time.time_ns() // 1_000_000,
        "severity_id": 3 if denied else 2 if detail else 1,
        "status_id": 2 if denied else 1,
        "action_id": 2 if denied else 1,
        "action": "Denied" if denied else "Allowed",
        "disposition_id": 2 if denied else 1,
        "metadata": {
            "version": "1.8.0",
            "uid": uid,
            "correlation_uid": attempt.first_record,
            "product": _PRODUCT,
            "profiles": ("security_control",),
            "tenant_uid": session.workspace,
        },
        "src_endpoint": {"uid": session.sandbox},
        "unmapped": own,
    }
    if detail:
        event["status_code"] = decision.code if isinstance(decision, ProxyError) else "audit"
        event["message"] = detail[:MAX_TEXT_CHARS]
    if attempt.failure is not None:
        code, why = attempt.failure.code, attempt.failure.detail[:MAX_TEXT_CHARS]
        event |= {"status_id": 2, "status_code": code, "message": why}
    if decision.rule:
        event["firewall_rule"] = {"name": decision.rule[:MAX_TEXT_CHARS]}
    if attempt.destination is not None:
        host, port = attempt.destination
        event["dst_endpoint"] = {"ip" if as_ip(host) else "domain": host, "port": port}
    if attempt.method is not None:
        _add_request(event, attempt, attempt.method.upper())
    if ended:
        event["traffic"] = {"bytes_out": attempt.bytes_sent, "bytes_in": attempt.bytes_received}
    if attempt.opened is not None:
        event["actor"] = {"process": _process(attempt.opened)}
    if attempt.caller is not None:
        event["actor"] = {"user": {"uid": attempt.caller}}
    if "actor" in event:
        event["metadata"]["profiles"] += ("host",)
    if attempt.command is not None:
        own["command"] = attempt.command[:MAX_TEXT_CHARS]
    if isinstance(decision, ProxyError) and 0 < len(str(decision.call or "")) <= MAX_TEXT_CHARS:
        own["call"] = decision.call
    if attempt.providers:
        own["providers"] = attempt.providers
    if attempt.middlewares:
        own["middlewares"] = attempt.middlewares
    event["type_uid"] = 100 * event["class_uid"] + event["activity_id"]
    return event


def _process(opened: Opened) -> dict[str, Any]:
    path, sha256 = (opened.program.path or "")[:MAX_TEXT_CHARS], opened.program.sha256
    name, hashes = path.rpartition("/")[2], [{"algorithm_id": 3, "value": sha256}] if sha256 else []
    file = {"type_id": 1, "name": name, "path": path, "hashes": hashes}
    return {"pid": opened.pid} | ({"name": name, "file": file} if path else {})


def _add_request(event: dict[str, Any], attempt: Attempt, method: str) -> None:
    url = {"scheme": "https" if attempt.tls else "http", "path": attempt.path[:MAX_TEXT_CHARS]}
    event["http_request"] = {"url": url} | (
        {"http_method": method} if method in _ACTIVITIES else {}
    )
    event["class_uid"], event["activity_id"] = 4002, _ACTIVITIES.get(method, OTHER)
    event["activity_name"] = method[:MAX_TEXT_CHARS]
    if attempt.status is not None:
        event["http_response"] = {"code": attempt.status}
