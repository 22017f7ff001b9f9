"""The keys of a new cell, and the first record of its log."""

from dataclasses import dataclass, field

from coordinator.engine.rules.declare import API_HOLDER
from coordinator.protocol import tokens
from coordinator.protocol.claims import Certificate
from coordinator.protocol.codec import checked
from coordinator.protocol.declaration import AuthorityTerms, PoolTerms, WorkspaceTerms
from coordinator.protocol.enums import Role
from coordinator.protocol.events import (
    AuthorityDeclared,
    KeyAdded,
    LevelRaised,
    PoolDeclared,
    WorkspaceDeclared,
)
from coordinator.protocol.frames import Purpose, signed_bytes
from coordinator.protocol.keys import SigningKey
from coordinator.protocol.levels import FIRST_LEVEL, LATEST_LEVEL
from coordinator.protocol.records import Events, Genesis

FIRST_HOLDER = "default"


@dataclass(frozen=True)
class Keyring:
    root: SigningKey = field(default_factory=SigningKey.generate)
    cell: SigningKey = field(default_factory=SigningKey.generate)
    operator: SigningKey = field(default_factory=SigningKey.generate)
    authority: SigningKey = field(default_factory=SigningKey.generate)
    enrolment: SigningKey = field(default_factory=SigningKey.generate)
    api: SigningKey = field(default_factory=SigningKey.generate)


def genesis(
    keys: Keyring,
    cell: str,
    partition: int,
    *,
    workspace: str,
    pool: str,
    receipts: bool,
    level: int = LATEST_LEVEL,
) -> bytes:
    """Return the first record of a cell with one operator, authority, workspace and pool."""
    claims = checked(Certificate, cell=cell, incarnation=0, key=keys.cell.public.raw)
    certificate = tokens.issue(keys.root, claims)
    terms = checked(WorkspaceTerms, authority=FIRST_HOLDER, namespace_uid=workspace, pool=pool)
    raised = [LevelRaised(level=level)] if level > FIRST_LEVEL else []
    events: Events = (
        *raised,
        AuthorityDeclared(authority=FIRST_HOLDER, terms=AuthorityTerms(http=True)),
        PoolDeclared(pool=pool, terms=PoolTerms(receipts="required" if receipts else "waived")),
        WorkspaceDeclared(workspace=workspace, terms=terms),
        KeyAdded(key=keys.root.public.raw, role=Role.ROOT, holder=cell),
        KeyAdded(
            key=keys.cell.public.raw,
            role=Role.CELL,
            holder=cell,
            certificate=certificate,
            serial=0,
            issuer=keys.root.public.id,
        ),
        KeyAdded(key=keys.api.public.raw, role=Role.API, holder=API_HOLDER),
        KeyAdded(key=keys.operator.public.raw, role=Role.OPERATOR, holder=FIRST_HOLDER),
        KeyAdded(key=keys.authority.public.raw, role=Role.AUTHORITY, holder=FIRST_HOLDER),
        KeyAdded(key=keys.enrolment.public.raw, role=Role.ENROLMENT, holder=pool),
    )
    first = Genesis(incarnation=0, partition=partition, events=events)
    return signed_bytes(keys.root, Purpose.GENESIS, cell, first, level)
