"""Show each sandbox's status in a SandboxSession, and its changes as Events on the Sandbox."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from msgspec.structs import replace

from coordinator.controller.api_server import ApiError, ApiServer
from coordinator.controller.cluster import Cluster
from coordinator.controller.lifecycle import View
from coordinator.controller.objects import Object, SandboxSession, SessionStatus
from coordinator.controller.work_queue import Waiting, WorkQueue
from coordinator.engine.rules.status import status_fields
from coordinator.protocol.enums import Phase
from coordinator.protocol.values import SandboxKey

SETTLE_S = 0.25
"""Changes within this time are written as one."""
NOT_ADMITTED = "waiting"
_STARTING = ("no_pod", "no_address", "runtime_unreachable")
_EXPECTED = (
    *(None, *_STARTING, "unclaimed", "waiting_for_capacity", "finished", "expired"),
    *("suspended", "revoked", "restarted", "revised", "drained", "rebalanced"),
)
"""The reasons that are no cause for a warning."""


async def record_event(
    api: ApiServer, about: Object, reason: str, message: str, is_warning: bool
) -> None:
    """An Event that cannot be written is dropped, as those of Kubernetes' own controllers are."""
    own, now = about.metadata, datetime.now(UTC).strftime("%FT%TZ")
    event = {
        "metadata": {"generateName": f"{own.name[:200].rstrip('.-')}-"},
        "involvedObject": about.reference() | {"namespace": own.namespace},
        "reason": reason,
        "message": message,
        "type": "Warning" if is_warning else "Normal",
        "source": {"component": "sandbox-coordinator"},
        **dict.fromkeys(("firstTimestamp", "lastTimestamp"), now),
    }
    with suppress(ApiError):
        await api.call("POST", f"/api/v1/namespaces/{own.namespace}/events", event)


def status_of(key: SandboxKey, view: View, problem: Waiting | None) -> SessionStatus:
    shown = SessionStatus(phase=NOT_ADMITTED, workspace=key.workspace, sandbox=key.id)
    if view.row is not None:
        status = status_fields(view.row)
        shown = replace(
            shown,
            phase=status.phase.value,
            owner=status.owner,
            epoch=status.epoch,
            reason="policy_rejected" if status.rejected else status.reason and status.reason.value,
            message=status.message,
            generation=status.generation,
            policy_revision=status.applied_policy_revision,
            version=status.version,
        )
    if problem := problem or _lack(view):
        return replace(shown, reason=problem.reason, message=str(problem))
    return shown


def _lack(view: View) -> Waiting | None:
    spec, pod = view.sandbox.spec, view.pod
    if spec.shutdown_time and spec.shutdown_time <= view.now:
        return Waiting("expired", "its shutdownTime has passed")
    if spec.operating_mode == "Suspended":
        return None
    if pod is None:
        failed = (
            c.message for c in view.sandbox.status.conditions if c.reason == "ReconcilerError"
        )
        return Waiting("pod_refused", why) if (why := next(failed, "")) else Waiting("no_pod", "")
    if view.live_pod is None:
        return Waiting("finished", f"its pod's phase is {pod.status.phase}")
    if pod.address is None:
        return Waiting("no_address", "")
    if view.goal is Phase.STOPPED and view.is_enrolled and view.row:
        return Waiting(str(view.row.reason), "delete its pod to start a new generation")
    return view.terms.problem if view.terms else None


def _news(status: SessionStatus) -> str | None:
    """Describe a status for an Event, unless it is only on the way to another."""
    is_starting = status.reason in _STARTING if status.reason else status.phase == NOT_ADMITTED
    if is_starting or status.phase in (Phase.RESERVED, Phase.RELEASING):
        return None
    text = status.phase
    if status.phase == Phase.ACTIVE:
        text += f" on {status.owner} at epoch {status.epoch}"
        text += f", with policy revision {status.policy_revision}"
    cause = None if status.reason == status.phase else status.reason
    return ": ".join(filter(None, (text, cause, status.message)))


class Reports:
    def __init__(
        self,
        cluster: Cluster,
        view: Callable[[SandboxKey], View | None],
        problem: Callable[[SandboxKey], Waiting | None],
    ) -> None:
        self._cluster, self._view, self._problem = cluster, view, problem
        self._api = cluster.api.with_its_own_queue()  # so that no admission waits behind a report
        self.queue = WorkQueue[SandboxKey](self._reconcile, lambda key: key.workspace)
        self._told: dict[SandboxKey, str] = {}

    async def _reconcile(self, key: SandboxKey) -> None:
        if (view := self._view(key)) is None or view.sandbox.metadata.deletion_timestamp:
            self._told.pop(key, None)
            return
        own, new = view.sandbox.metadata, status_of(key, view, self._problem(key))
        old = self._cluster.sessions.get(own.namespace, own.name)
        was = old.status if old and old.status.sandbox == key.id else None
        is_known = was is not None and was.version > new.version  # to a controller that is ahead
        if is_known or (was and replace(was, version=new.version) == new):
            self._told[key] = (was and _news(was)) or self._told.get(key, "")
            return
        owners = [view.sandbox.reference() | {"controller": True}]
        metadata = {"namespace": own.namespace, "name": own.name, "ownerReferences": owners}
        written = await self._api.write(SandboxSession, old, {"metadata": metadata, "status": new})
        self._cluster.sessions.note(written)
        if (news := _news(new)) and news != self._told.get(key):
            self._told[key], is_warning = news, new.reason not in _EXPECTED
            await record_event(self._api, view.sandbox, new.phase.title(), news, is_warning)
