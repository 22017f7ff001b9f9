"""Work out the policy, labels and idle limit that a Sandbox should have in the cell."""

from typing import NamedTuple

from coordinator.controller import names
from coordinator.controller.objects import SANDBOXES_GROUP, Sandbox, SandboxPolicy
from coordinator.controller.work_queue import Waiting
from coordinator.engine.rules import rows
from coordinator.protocol.declaration import in_seconds
from coordinator.protocol.labels import TOO_MANY, within_limits
from coordinator.protocol.values import MAX_IDLE_S, MAX_POLICY_BYTES, digest_of

WITHDRAWN = b"{}"
"""Every owner rejects this document, which freezes the sandbox. A policy cannot be taken away, and
a valid one that allowed no host would still start the agent, with the default access to files."""
_WITHDRAWN_DIGEST = digest_of(WITHDRAWN)


class Terms(NamedTuple):
    policy: bytes | None
    digest: bytes | None
    labels: dict[str, str]
    suspend_after_idle: int | None
    problem: Waiting | None

    def differ_from(self, row: rows.Sandbox) -> bool:
        limit_s = self.suspend_after_idle
        same = self.digest == row.revision.policy_digest and self.labels == dict(row.labels)
        return not same or limit_s not in (None, row.suspend_after_idle)


def terms_of(
    sandbox: Sandbox, policy: SandboxPolicy | None, row: rows.Sandbox | None, shared_s: int | None
) -> Terms:
    """`policy` is the one that it names, and `shared_s` is its workspace's idle limit."""
    own = sandbox.labels.items()
    labels = {key: value for key, value in own if f"{SANDBOXES_GROUP}/" not in key}
    # A sandbox's own limit cannot be removed, so it is set to the workspace's.
    limit_s = None if row is None or row.suspend_after_idle is None else shared_s or 0
    try:
        if sandbox.is_unclaimed:
            raise Waiting("unclaimed", "it is in a warm pool, and has no policy and no secrets")
        if not within_limits(labels):
            raise Waiting("too_many_labels", TOO_MANY)
        usable = _usable(sandbox.labels.get(names.POLICY), policy)
    except Waiting as problem:
        if row is None or row.revision.policy_digest is None:
            return Terms(None, None, {}, limit_s, problem)
        return Terms(WITHDRAWN, _WITHDRAWN_DIGEST, {}, limit_s, problem)
    terms = Terms(usable.document, usable.digest, labels, limit_s, None)
    try:
        text = sandbox.annotations.get(names.SUSPEND_AFTER_IDLE)
        return terms if text is None else terms._replace(suspend_after_idle=_idle_limit_s(text))
    except ValueError as error:
        mistake = Waiting("bad_annotation", f"{names.SUSPEND_AFTER_IDLE}: {error}")
        return terms._replace(suspend_after_idle=0, problem=mistake)


def _usable(name: str | None, policy: SandboxPolicy | None) -> SandboxPolicy:
    if not name:
        raise Waiting("no_policy", f"it names no SandboxPolicy in the label {names.POLICY}")
    if policy is None:
        raise Waiting("no_policy", f"its namespace has no SandboxPolicy {name}")
    if len(policy.document) > MAX_POLICY_BYTES:
        raise Waiting("policy_rejected", f"SandboxPolicy {name} is over {MAX_POLICY_BYTES} bytes")
    return policy


def _idle_limit_s(text: str) -> int:
    if (seconds := int(in_seconds(text.strip()))) > MAX_IDLE_S:
        raise ValueError("is at most 30d")
    return seconds
