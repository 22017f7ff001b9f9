"""Say on each SandboxPolicy whether it can be enforced. A sandbox's owner judges it again."""

from datetime import UTC, datetime

from msgspec.structs import replace

from coordinator.controller.cluster import Cluster
from coordinator.controller.objects import Condition, PolicyStatus
from coordinator.controller.reports import record_event
from coordinator.controller.work_queue import WorkQueue
from coordinator.errors import InvalidInput
from coordinator.protocol.codec import printable
from coordinator.proxy.parser_pool import ParserPool
from coordinator.proxy.policy.rules import MAX_POLICY_BYTES, Policy

VERDICTS_KEPT = 32
MAX_MESSAGE_CHARS = 1024


def verdict(document: bytes) -> tuple[str, str]:
    """Return a reason and a message. Only a supervisor knows which middleware it has."""
    if len(document) > MAX_POLICY_BYTES:
        return "Invalid", f"it is over {MAX_POLICY_BYTES} bytes"
    try:
        policy = Policy(document, "spec", False)
        if named := [each.middleware for each in policy.file.network_middlewares.values()]:
            policy = Policy(document, "spec", False, named)
    except InvalidInput as error:
        return "Invalid", str(error)
    for_run, for_a_sidecar = (next(iter(policy.problems(x).values()), "") for x in (True, False))
    if for_run:
        return "Invalid", for_run
    if for_a_sidecar:
        cause = for_a_sidecar.removeprefix("spec:1: ").partition("; use")[0]
        return "OnlyForRun", f"it is valid under `run`, but not under `sidecar` ({cause})"
    return "Valid", ""


class Policies:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._verdicts = cluster, ParserPool(verdict, VERDICTS_KEPT)
        self.queue = WorkQueue[tuple[str, str]](self._reconcile, lambda name: name[0])

    async def _reconcile(self, name: tuple[str, str]) -> None:
        if (policy := self._cluster.policies.get(*name)) is None:
            return
        old, generation = next(iter(policy.status.conditions), None), policy.metadata.generation
        if old is not None and old.observed_generation == generation:
            return
        reason, message = await self._verdicts.load(name[0], policy.document)
        new = Condition(
            type="Valid",
            status=str(reason != "Invalid"),
            reason=reason,
            message=printable(message.removeprefix("spec:1: "))[:MAX_MESSAGE_CHARS],
            observed_generation=generation,
            last_transition_time=datetime.now(UTC).strftime("%FT%TZ"),
        )
        if old is not None and old.status == new.status:
            new = replace(new, last_transition_time=old.last_transition_time)
        api, status = self._cluster.api, {"status": PolicyStatus(conditions=(new,))}
        self._cluster.policies.note(await api.patch(policy, status, "/status"))
        if reason == "Invalid":
            await record_event(api, policy, reason, new.message, True)
