"""Add the keys that need a root's certificate, and revoke any key.

A key rotates by adding the new one, moving its users over, and revoking the old one. A revoked key
never returns. A revocation is refused only where it would leave the cell unable to work or to be
repaired.
"""

from coordinator.engine.rules import replicas
from coordinator.engine.rules.context import RuleContext, RuleResult, refuse
from coordinator.engine.rules.state import State
from coordinator.errors import InvalidInput
from coordinator.protocol import events as e
from coordinator.protocol import tokens
from coordinator.protocol.claims import Certificate
from coordinator.protocol.commands import RevokeKey
from coordinator.protocol.enums import Reason, Role
from coordinator.protocol.keys import PublicKey, key_id


def floor(state: State) -> int:
    """Return the lowest serial of a current cell key."""
    return min(key.serial or 0 for key in state.keys.values() if key.role is Role.CELL)


def add_certified(context: RuleContext, certificate: str) -> RuleResult:
    state = context.state
    try:
        issuer = str(tokens.unverified(Certificate, certificate)[0].get("kid"))
        root = state.keys.get(issuer)
        if root is None or root.role is not Role.ROOT:
            raise InvalidInput("no current root key signed the certificate")
        claims = tokens.verify(Certificate, certificate, PublicKey(root.raw))
    except InvalidInput as error:
        return refuse(Reason.BAD_SIGNATURE, str(error))
    if (claims.cell, claims.incarnation) != (state.cell, state.incarnation):
        return refuse(Reason.MISDIRECTED, "the certificate is for another cell or incarnation")
    role, new_id = Role(claims.role), key_id(claims.key)
    if new_id in state.revoked_keys:
        return refuse(Reason.KEY_REVOKED, "a revoked key never returns")
    if known := state.keys.get(new_id):
        return [] if known.role is role else refuse(Reason.KEY_IN_USE, f"it is a {known.role} key")
    highest = max(key.serial or 0 for key in state.keys.values())
    if role is Role.CELL and claims.serial <= highest:
        return refuse(Reason.STALE_REVISION, f"a new cell key needs a serial above {highest}")
    added = e.KeyAdded(
        key=claims.key,
        role=role,
        holder=state.cell,
        certificate=certificate,
        serial=claims.serial if role is Role.CELL else None,
        issuer=issuer,
    )
    return [added]


def revoke(context: RuleContext, command: RevokeKey) -> RuleResult:
    """Revoke a key, even an unknown one, because a revocation can overtake the key's addition."""
    state = context.state
    if why := _still_needed(context, command.key):
        return refuse(Reason.KEY_IN_USE, why)
    events: list[e.Event] = []
    if command.key not in state.revoked_keys:
        events.append(e.KeyRevoked(key=command.key))
    for replica in state.replicas.values():
        enrolled_with_it = command.evict and replica.enrolled_by == command.key
        if (enrolled_with_it or replica.id == command.key) and not replica.ended:
            events.append(replicas.evicted(replica))
    return events


def _still_needed(context: RuleContext, revoked: str) -> str | None:
    keys = context.state.keys
    if revoked == context.signer:
        return "the leading worker signs with it; first let a worker with another key take over"
    if (key := keys.get(revoked)) is None:
        return None
    others = [other for other_id, other in keys.items() if other_id != revoked]
    if any(other.role is Role.CELL and other.issuer == revoked for other in others):
        return "it certified a current cell key; first rotate that under the new root"
    if key.role in (Role.ROOT, Role.OPERATOR) and all(o.role is not key.role for o in others):
        return f"it is the last {key.role} key; first add another"
    return None
