"""Make `schemas/` from the models. `make schemas` writes it, and a test fails when it drifts."""

import json
from pathlib import Path

import msgspec
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from coordinator.api.app import routes
from coordinator.engine.log.snapshot import Manifest, Page
from coordinator.engine.rules.state import Tables
from coordinator.ops.audit.archive import Header
from coordinator.ops.signed_heads import HeadFile
from coordinator.ops.usage.rows import Progress, UsageRow
from coordinator.protocol import claims, tokens
from coordinator.protocol.codec import as_json, decode, encode, peek
from coordinator.protocol.commands import COMMANDS, Requests
from coordinator.protocol.declaration import Declaration
from coordinator.protocol.directives import Notice
from coordinator.protocol.encryption import Encrypted
from coordinator.protocol.frames import Frame, Purpose
from coordinator.protocol.levels import LATEST_LEVEL
from coordinator.protocol.pushes import Push
from coordinator.protocol.records import Batch, Claim, Genesis, Head, Recovery
from coordinator.protocol.replies import ReplicaStatus, Replies, SandboxStatus
from coordinator.protocol.reports import Enrolment, Reports
from coordinator.protocol.request_records import RequestBatch
from coordinator.sdk.epoch_file import StoredEpoch
from tests.contract.history import RUNTIME, history
from tests.story import KEYS

SCHEMAS = Path(__file__).parents[2] / "schemas"
LATEST = f"v{LATEST_LEVEL}"
"""The folders of earlier levels never change, except for the HTTP API's description."""

BODIES = {
    Purpose.COMMANDS: Requests,
    Purpose.REVOCATIONS: Requests,
    Purpose.REPORTS: Reports,
    Purpose.PUSH: Push,
    Purpose.ENROLMENT: Enrolment,
    Purpose.REPLIES: Replies,
    Purpose.NOTICE: Notice,
    Purpose.GENESIS: Genesis,
    Purpose.RECOVERY: Recovery,
    Purpose.CLAIM: Claim,
    Purpose.BATCH: Batch,
    Purpose.HEAD: Head,
    Purpose.SNAPSHOT: Manifest,
    Purpose.REQUESTS: RequestBatch,
}
TOKENS = {
    kind.__name__.lower(): kind
    for kind in (
        *(claims.Certificate, claims.Lease, claims.Grant),
        *(claims.Proof, claims.Receipt, claims.Activation, claims.Bearer),
        claims.Termination,
    )
}
SHAPES = {
    "frame": Frame,
    **{model.__name__.lower(): model for model in BODIES.values()},
    "encrypted": Encrypted,
    "command": COMMANDS.shape,
    "sandbox-status": SandboxStatus,
    "replica-status": ReplicaStatus,
    "snapshot-tables": Tables,
    "snapshot-page": Page,
    "declaration": Declaration,
    "archive-header": Header,
    "head-file": HeadFile,
    "epoch-file": StoredEpoch,
    "usage-row": UsageRow,
    "usage-progress": Progress,
    **{f"jwt-{name}": kind for name, kind in TOKENS.items()},
}


def _is_tag(field):
    inner = field["schema"].get("schema", {})
    return inner.get("type") == "literal" and len(inner["expected"]) == 1


class Generator(GenerateJsonSchema):
    def bytes_schema(self, schema):
        """pydantic would state a length in bytes as if it were the length of the base64 text."""
        sizes = {f"x-{end}-bytes": schema.get(f"{end}_length") for end in ("min", "max")}
        sizes = {name: size for name, size in sizes.items() if size is not None}
        return {"type": "string", "contentEncoding": "base64url", "x-msgpack": "bin", **sizes}

    def field_is_required(self, field, total):
        """`kind` has a default in Python, but a message must carry it."""
        return _is_tag(field) or super().field_is_required(field, total)

    def field_title_should_be_set(self, schema):
        return False


def schema(shape):
    if shape in (StoredEpoch, UsageRow, Progress):
        parts = msgspec.json.schema_components([shape])[1]
        made = parts.pop(shape.__name__) | ({"$defs": parts} if parts else {})
        return {"$schema": Generator.schema_dialect, **made}
    made = TypeAdapter(shape).json_schema(mode="serialization", schema_generator=Generator)
    return {"$schema": Generator.schema_dialect, **made}


def vectors():
    """The first frame of each purpose, and every kind of command, token and status."""
    told = history()
    frames, commands = {}, {}
    for data in told.frames:
        frame = decode(Frame, data)
        encrypted = peek(frame.body, "cipher") is not None
        body = frame.read(Encrypted if encrypted else BODIES[frame.purpose])
        vector = {
            "frame": data.hex(),
            "digest": frame.digest.hex(),
            "schema": type(body).__name__.lower(),
            "body": as_json(body),
        }
        kinds = [x.kind for x in getattr(body, "directives", ()) + getattr(body, "reports", ())]
        kinds += ["encrypted"] * encrypted
        for name in [f"{frame.purpose}-{kind}" for kind in kinds] or [frame.purpose]:
            frames.setdefault(name, vector)
        for request in getattr(body, "requests", ()):
            command = COMMANDS.decode(request.command)
            vector = {"msgpack": request.command.hex(), "id": request.id, "schema": "command"}
            vector["digest"] = request.digest().hex()
            vector["body"] = json.loads(command.model_dump_json(exclude_none=True))
            commands.setdefault(command.kind, vector)
    jwts = {}
    for name, token in told.tokens.items():
        header, body = tokens.unverified(TOKENS[name], token)
        jwts[name] = {"jwt": token, "kid": header["kid"], "schema": f"jwt-{name}"}
        jwts[name]["body"] = json.loads(body.model_dump_json())
    statuses = {
        name: {"msgpack": encode(row).hex(), "schema": name, "body": row.model_dump(mode="json")}
        for name, row in told.statuses.items()
    }
    signers = {**vars(KEYS), "runtime": RUNTIME, "replica": told.replica_key}
    keys = {
        name: {"seed": key.native.private_bytes_raw().hex(), "public": str(key.public)}
        | {"id": key.public.id}
        for name, key in signers.items()
    }
    made = {"frames": frames, "commands": commands, "tokens": jwts, "statuses": statuses}
    return {"test-keys": keys, **made}


def files():
    documents = {f"{LATEST}/{name}.schema.json": schema(shape) for name, shape in SHAPES.items()}
    documents |= {f"{LATEST}/vectors/{name}.json": vector for name, vector in vectors().items()}
    documents["v1/openapi.json"] = routes(service=None).openapi()
    return {name: json.dumps(document, indent=1) + "\n" for name, document in documents.items()}


if __name__ == "__main__":
    for name, text in files().items():
        (SCHEMAS / name).parent.mkdir(parents=True, exist_ok=True)
        (SCHEMAS / name).write_text(text)
