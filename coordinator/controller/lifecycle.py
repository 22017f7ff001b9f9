"""Choose the next step that brings a Sandbox and its row in the cell into agreement.

The choice depends only on what Kubernetes and the log hold now, so a controller that is killed
between any two steps, or that has missed events, goes on from there.
"""

from datetime import datetime
from enum import Enum, auto
from typing import NamedTuple

from coordinator.controller import names
from coordinator.controller.objects import Pod, Sandbox
from coordinator.controller.terms import Terms
from coordinator.engine.rules import rows
from coordinator.protocol.enums import Phase


class Step(Enum):
    ADD_FINALIZER = auto()
    DELETE = auto()
    REMOVE_FINALIZER = auto()
    REVOKE = auto()
    REVISE = auto()
    ENROL = auto()
    """Dial the pod's runtime, and admit, restart or resume the sandbox with its key."""
    NOTE_SUSPENDING = auto()
    """It precedes the suspension in the cell, so that any later resume keeps the generation."""
    SUSPEND = auto()
    SUSPEND_IF_IDLE = auto()
    RESUME = auto()
    NOTE_RESUMED = auto()
    STOP_POD = auto()
    """Set the Sandbox to Suspended, because the cell has suspended it."""
    START_POD = auto()
    STOP_EXPOSED_POD = auto()


class View(NamedTuple):
    sandbox: Sandbox
    pod: Pod | None
    row: rows.Sandbox | None
    terms: Terms | None
    """None if its workspace is not live."""
    now: datetime
    opened_by: str | None = None
    """A NetworkPolicy that gives its pod egress."""
    may_sleep: bool = True

    @property
    def goal(self) -> Phase | None:
        return self.row.goal if self.row else None

    @property
    def note(self) -> str | None:
        return self.sandbox.metadata.annotations.get(names.SUSPENDED)

    @property
    def can_run(self) -> bool:
        return self.goal in (Phase.PENDING, Phase.SUSPENDED)

    @property
    def live_pod(self) -> Pod | None:
        """A pod that is being deleted counts until its grace ends, so that its agent can finish."""
        if self.pod is None or self.pod.status.phase in ("Succeeded", "Failed"):
            return None
        ends_at = self.pod.metadata.deletion_timestamp
        return self.pod if ends_at is None or self.now < ends_at else None

    @property
    def is_enrolled(self) -> bool:
        """Whether the row's runtime key is this pod's."""
        if self.pod is None or self.row is None:
            return False
        resumed = self.sandbox.metadata.annotations.get(names.RESUMED_POD)
        return self.pod.metadata.uid in (self.row.generation, resumed)


def next_step(view: View) -> Step | None:
    own, spec = view.sandbox.metadata, view.sandbox.spec
    if own.deletion_timestamp:
        if view.goal not in (None, Phase.DELETED):
            return Step.DELETE
        return Step.REMOVE_FINALIZER if names.FINALIZER in own.finalizers else None
    label = own.labels.get(names.RUNTIME)
    is_passed_on = label in (None, spec.pod_template.metadata.labels.get(names.RUNTIME))
    if names.FINALIZER not in own.finalizers or not is_passed_on:
        return Step.ADD_FINALIZER
    if view.opened_by and view.live_pod and spec.operating_mode != "Suspended":
        return Step.STOP_EXPOSED_POD
    if view.terms is None or view.goal is Phase.DELETED:
        return None
    if spec.shutdown_time and spec.shutdown_time <= view.now:
        return Step.REVOKE if view.can_run else None
    step = _while_suspended(view) if spec.operating_mode == "Suspended" else _while_running(view)
    is_outdated = view.row and view.row.admission and view.terms.differ_from(view.row)
    # A pod never starts under older terms, and nothing that takes authority away waits for them.
    is_urgent = step in (Step.REVOKE, Step.NOTE_SUSPENDING, Step.SUSPEND)
    return Step.REVISE if is_outdated and not is_urgent else step


def _while_suspended(view: View) -> Step | None:
    if view.note == str(view.sandbox.metadata.generation):
        return Step.START_POD if view.goal is Phase.PENDING else None
    if view.goal is not Phase.PENDING:
        return Step.SUSPEND
    if view.note is None:
        return Step.NOTE_SUSPENDING
    return None if view.live_pod and view.is_enrolled else Step.SUSPEND


def _while_running(view: View) -> Step | None:
    pod, is_resuming = view.live_pod, view.note is not None
    is_staying = pod is not None and pod.metadata.deletion_timestamp is None
    if pod and pod.address and is_staying and not view.is_enrolled:
        return Step.ENROL
    if pod is None or not view.is_enrolled:
        has_finished = view.pod is not None and view.pod.metadata.deletion_timestamp is None
        has_ended = not is_resuming or (pod is None and has_finished)
        return Step.REVOKE if view.can_run and has_ended else None
    if view.row is None or not (is_staying and view.can_run):
        return None
    if view.goal is Phase.SUSPENDED:
        return Step.RESUME if is_resuming else Step.STOP_POD
    if is_resuming:
        return Step.NOTE_RESUMED
    if pod.address and str(pod.address) != view.row.runtime_address:
        return Step.RESUME
    activity = view.row.session.activity if view.row.session else None
    is_advised = activity is not None and activity.advised_s is not None
    return Step.SUSPEND_IF_IDLE if is_advised and view.may_sleep else None
