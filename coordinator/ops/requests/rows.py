"""Turn a decision record, which is an OCSF event, into a flat row."""

from typing import Any, Literal, NamedTuple

import msgspec

from coordinator.errors import InvalidInput
from coordinator.ops.audit.times import format_time
from coordinator.protocol.claims import Grant
from coordinator.protocol.values import digest_of

Action = Literal["allowed", "denied", "ended", "missing"]
SHORT_ID_CHARS = 10
LAST_MS = 253_402_300_799_999


class Call(msgspec.Struct, frozen=True):
    """What a denied GraphQL, JSON-RPC or MCP request asked for."""

    kind: str
    name: str | None = None
    fields: tuple[str, ...] = ()


class RequestRow(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    time_ms: int
    workspace: str
    sandbox: str
    generation: str | None = None
    epoch: int
    replica: str | None = None
    action: Action
    """`ended` closes a long request that was `allowed`. `missing` stands for lost records."""
    method: str | None = None
    scheme: str | None = None
    host: str | None = None
    port: int | None = None
    path: str | None = None
    call: Call | None = None
    status: int | None = None
    error: str | None = None
    reason: str | None = None
    rule: str | None = None
    policy_revision: int | None = None
    program: str | None = None
    caller: str | None = None
    """The key that connected into the sandbox, if it was not the agent that connected out."""
    bytes_sent: int | None = None
    bytes_received: int | None = None
    first_id: str | None = None
    """The id of the first record of the same request."""

    @property
    def short_id(self) -> str:
        return digest_of(self.id.encode()).hex()[:SHORT_ID_CHARS]

    @property
    def request(self) -> str | None:
        """Describe it in a line, such as `GET https://example.com/a` or `example.com:5432`."""
        if self.host is None:
            return None
        host = f"[{self.host}]" if ":" in self.host else self.host
        if self.caller is not None:
            kind = "request" if self.rule == "inbound" else self.rule
            return f"inbound {kind}" + f" to port {self.port}" * bool(self.port)
        if self.method is None:
            return f"{host}:{self.port}"
        is_usual = (self.scheme, self.port) in (("http", 80), ("https", 443))
        return f"{self.method} {self.scheme}://{host}{f':{self.port}' * (not is_usual)}{self.path}"

    def document(self) -> dict[str, Any]:
        first = {"id": self.id, "short_id": self.short_id, "time": format_time(self.time_ms)}
        return first | dict(msgspec.to_builtins(self))


COLUMNS = ("id", "short_id", "time", *RequestRow.__struct_fields__[1:])


class Decided(NamedTuple):
    row: RequestRow
    event: dict[str, Any]
    """The record as OCSF."""


def decided(line: bytes, grant: Grant) -> Decided:
    """Read a record. Whose it is comes from the grant, whatever the record says."""
    try:
        event = msgspec.json.decode(line)
        event["metadata"]["tenant_uid"] = grant.workspace
        event["src_endpoint"] = {"uid": grant.sandbox}
        event["unmapped"] |= {k: getattr(grant, k) for k in ("generation", "epoch", "replica")}
        row = msgspec.convert(_flattened(event, grant), RequestRow)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise InvalidInput("a decision record is malformed") from None
    if not 0 <= row.time_ms <= LAST_MS:
        raise InvalidInput("a decision record's time is out of range")
    return Decided(row, event)


def _flattened(event: dict[str, Any], grant: Grant) -> dict[str, Any]:
    def at(*path: str) -> Any:
        found: Any = event
        for name in path:
            found = found and found.get(name)
        return found

    uid, first = at("metadata", "uid"), at("metadata", "correlation_uid")
    is_denied = event["action"] == "Denied"
    return {
        "id": uid,
        "time_ms": event["time"],
        "workspace": grant.workspace,
        "sandbox": grant.sandbox,
        "generation": grant.generation,
        "epoch": grant.epoch,
        "replica": grant.replica,
        "action": "denied" if is_denied else "allowed" if first == uid else "ended",
        "method": at("activity_name"),
        "scheme": at("http_request", "url", "scheme"),
        "host": at("dst_endpoint", "domain") or at("dst_endpoint", "ip"),
        "port": at("dst_endpoint", "port"),
        "path": at("http_request", "url", "path"),
        "call": at("unmapped", "call"),
        "status": at("http_response", "code"),
        "error": at("status_code"),
        "reason": at("message"),
        "rule": at("firewall_rule", "name"),
        "policy_revision": at("unmapped", "policy_revision"),
        "program": at("actor", "process", "file", "path"),
        "caller": at("actor", "user", "uid"),
        "bytes_sent": at("traffic", "bytes_out"),
        "bytes_received": at("traffic", "bytes_in"),
        "first_id": first,
    }


def missing(workspace: str, sandbox: str, epoch: int, at_ms: int, why: str) -> Decided:
    """Return the row, and the OCSF base event, that stand for records that may be lost."""
    uid = f"missing-{digest_of(f'{workspace} {sandbox} {epoch} {why}'.encode()).hex()[:28]}"
    names = {"workspace": workspace, "sandbox": sandbox}
    row = RequestRow(
        id=uid,
        time_ms=at_ms,
        workspace=workspace,
        sandbox=sandbox,
        epoch=epoch,
        action="missing",
        reason=why,
    )
    product = {"name": "sandbox-coordinator"}
    event = {
        "category_uid": 0,
        "class_uid": 0,
        "activity_id": 99,
        "type_uid": 99,
        "severity_id": 3,
        "activity_name": "Records missing",
        "time": at_ms,
        "message": why,
        "metadata": {"version": "1.8.0", "uid": uid, "product": product, "tenant_uid": workspace},
        "unmapped": {**names, "epoch": epoch},
    }
    return Decided(row, event)
