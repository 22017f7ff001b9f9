"""Carry out each step of a Sandbox's life."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, assert_never

from coordinator.controller import enrolment, names, network
from coordinator.controller.cell import Cell
from coordinator.controller.cluster import Cluster
from coordinator.controller.lifecycle import Step, View, next_step
from coordinator.controller.objects import Pod
from coordinator.controller.reports import record_event
from coordinator.controller.shared_reads import SharedReads
from coordinator.controller.terms import WITHDRAWN, Terms, terms_of
from coordinator.controller.work_queue import Waiting, WorkQueue
from coordinator.engine.rules import rows
from coordinator.engine.rules.idleness import idle_since_ms
from coordinator.errors import Refused
from coordinator.protocol.enums import Phase, Reason
from coordinator.protocol.values import SandboxKey, digest_of


def _needs_confirmation(step: Step, view: View) -> bool:
    """The API server refuses a stale patch, an owner decides on idleness, and the cell admits a
    sandbox only once. Every other step would do harm if the watches or the log were behind.
    """
    is_first_pod = step is Step.ENROL and view.row is None
    return not is_first_pod and step not in (Step.ADD_FINALIZER, Step.SUSPEND_IF_IDLE)


def _asked(view: View | None) -> object:
    return view and (
        view.sandbox.metadata.generation,
        view.note,
        view.pod and view.pod.metadata.uid,
    )


class Sandboxes:
    def __init__(self, cluster: Cluster, cell: Cell) -> None:
        self._cluster, self._cell, self._authority = cluster, cell, cell.authority
        self.queue = WorkQueue[SandboxKey](self._reconcile, lambda key: key.workspace)
        self._uids = SharedReads(cluster.sandboxes.uids)
        self._policies = SharedReads[tuple[str, str], object](
            lambda name: cluster.policies.refresh(*name)
        )
        self._revised_at: dict[SandboxKey, float] = {}
        self._ungoverned_at: dict[SandboxKey, int] = {}
        """The version of each Sandbox whose pod was found to have no runtime."""

    def view(self, key: SandboxKey) -> View | None:
        cluster, cell = self._cluster, self._cell
        if (sandbox := cluster.sandbox(key)) is None:
            return None
        namespace, pod, row = sandbox.metadata.namespace, cluster.pod_of(sandbox), cell.row(key)
        terms, opened_by, may_sleep = None, None, not sandbox.is_unclaimed
        if cell.has_workspace(key.workspace):
            policy = cluster.policies.get(namespace, sandbox.labels.get(names.POLICY, ""))
            shared_s = cell.state.workspaces[key.workspace].terms.suspend_after_idle
            terms = terms_of(sandbox, policy, row, shared_s)
        if pod is not None:
            opened_by = network.opened_by(cluster, namespace, pod.metadata.labels)
        may_sleep = may_sleep and self._awake_for_s(key, row) <= 0
        return View(sandbox, pod, row, terms, datetime.now(UTC), opened_by, may_sleep)

    async def _reconcile(self, key: SandboxKey) -> None:
        """Take one step. Whatever it changes brings the key back for the next."""
        if (view := self.view(key)) is None:
            self._forget(key)
            return await self._delete_if_orphaned(key)
        if (step := next_step(view)) and _needs_confirmation(step, view):
            await self._read_afresh(view, step)
            asked = _asked(self.view(key))
            if step is not Step.REVISE:  # which names the revision that it replaces
                await self._cell.catch_up()  # last, so that the row is no older than the objects
            view = self.view(key)
            if view is None or _asked(view) != asked or next_step(view) is not step:
                return self.queue.add(key)
        if step is not None:
            return await self._take(step, key, view)
        self._set_timers(key, view)
        return await self._require_governed(key, view)

    async def _read_afresh(self, view: View, step: Step) -> None:
        """Read the objects that a step rests on. Another controller may have seen newer objects."""
        cluster, own = self._cluster, view.sandbox.metadata
        has_its_labels = view.terms and view.row and view.terms.labels == dict(view.row.labels)
        if step is not Step.REVISE or not (has_its_labels and view.terms and view.terms.labels):
            await cluster.sandboxes.refresh(own.namespace, own.name)
        if step is Step.REVISE and (policy := view.sandbox.labels.get(names.POLICY)):
            await self._policies.read((own.namespace, policy))
        elif step in (Step.REVOKE, Step.RESUME, Step.SUSPEND):
            await cluster.pods.refresh(own.namespace, own.name)
        elif step is Step.STOP_EXPOSED_POD:
            await cluster.network_policies.refresh(own.namespace, view.opened_by or "")

    async def _take(self, step: Step, key: SandboxKey, view: View) -> None:
        authority, own = self._authority, view.sandbox.metadata
        run: dict[str, Any] = {"workspace": key.workspace, "sandbox": key.id}
        run["generation"] = view.row and view.row.generation
        match step:
            case Step.ADD_FINALIZER:
                finalizers = [*dict.fromkeys((*own.finalizers, names.FINALIZER))]
                labels = {k: v for k, v in own.labels.items() if k == names.RUNTIME}
                spec = {"podTemplate": {"metadata": {"labels": labels}}} if labels else {}
                await self._patch(view, {"finalizers": finalizers}, spec)
            case Step.DELETE:
                await self._delete(key, "the Sandbox is being deleted")
            case Step.REMOVE_FINALIZER:
                others = [each for each in own.finalizers if each != names.FINALIZER]
                await self._patch(view, {"finalizers": others})
            case Step.REVOKE:
                why = "its pod has ended, or the Sandbox has expired"
                await self._cell.catch_up(await authority.revoke(**run, reason=why))
            case Step.REVISE if view.row and view.terms:
                await self._revise(key, view.row, view.terms)
            case Step.ENROL if view.pod and view.terms:
                await self._enrol(key, view, view.pod, view.terms)
            case Step.NOTE_SUSPENDING:
                await self._note(view, names.RELEASING)
            case Step.SUSPEND:
                if view.goal is Phase.PENDING:  # a repeat of this id does not undo a wake
                    once = f"suspend-{own.uid}-{own.generation}"
                    await self._cell.catch_up(await authority.suspend(**run, command_id=once))
                await self._note(view, str(own.generation))
            case Step.SUSPEND_IF_IDLE if view.row:
                await self._suspend_if_idle(run, view.row)
            case Step.RESUME if view.pod:
                address = view.pod.address and str(view.pod.address)
                await self._cell.catch_up(await authority.resume(**run, runtime_address=address))
            case Step.NOTE_RESUMED:
                await self._note(view, None)
            case Step.STOP_POD:
                await self._note(view, str(own.generation + 1), {"operatingMode": "Suspended"})
            case Step.START_POD:
                await self._patch(view, {}, {"operatingMode": "Running"})
            case Step.STOP_EXPOSED_POD:
                await self._patch(view, {}, {"operatingMode": "Suspended"})
                why = f"it was suspended, because {network.opening(view.opened_by or '')}"
                await record_event(self._cluster.api, view.sandbox, "EgressOpened", why, True)
            case Step.REVISE | Step.ENROL | Step.SUSPEND_IF_IDLE | Step.RESUME:
                raise RuntimeError(f"{step} was chosen without what it needs")
            case _:
                assert_never(step)

    async def _enrol(self, key: SandboxKey, view: View, pod: Pod, terms: Terms) -> None:
        authority, uid, row = self._authority, pod.metadata.uid, view.row
        if pod.address is None or pod.metadata.labels.get(names.WORKSPACE) != key.workspace:
            await self._cluster.namespaces.refresh("", pod.metadata.namespace)
            raise Waiting("wrong_namespace", "its pod was made in another namespace of this name")
        public = await enrolment.runtime_key(self._cluster.api, self._cell.key, pod, pod.address)
        runtime: dict[str, Any] = {"workspace": key.workspace, "sandbox": key.id}
        runtime |= {"runtime_key": public, "runtime_address": str(pod.address)}
        runtime |= {"node": pod.spec.node_name, "reason": f"pod {uid} proved this key"}
        try:
            if row is None or row.admission is None:
                limit_s, given = terms.suspend_after_idle, terms.labels
                status = await authority.admit(
                    **runtime,
                    generation=uid,
                    policy=terms.policy,
                    labels=given,
                    suspend_after_idle=limit_s,
                )
            elif view.can_run and (view.note is not None or row.runtime_key == public.raw):
                # The cell refuses a second key under this id.
                once = f"enrol-{uid}"
                status = await authority.resume(
                    **runtime, generation=row.generation, command_id=once
                )
                await self._cell.catch_up(status)
                notes = {names.SUSPENDED: None, names.RESUMED_POD: uid}
                await self._patch(view, {"annotations": notes})
            else:
                status = await authority.restart(**runtime, generation=uid)
        except Refused as refusal:
            if refusal.reason != Reason.ALREADY_ADMITTED:  # by another controller
                raise
            return await self._cell.catch_up()
        return await self._cell.catch_up(status)

    async def _revise(self, key: SandboxKey, row: rows.Sandbox, terms: Terms) -> None:
        changes: dict[str, Any] = {"workspace": key.workspace, "sandbox": key.id}
        changes["suspend_after_idle"] = terms.suspend_after_idle
        # The cell refuses this number if another controller has changed the policy meanwhile.
        number = row.revision.policy_revision + (terms.digest != row.revision.policy_digest)
        changes |= {"policy": terms.policy, "policy_revision": number}
        gone = {name: None for name, _ in row.labels if name not in terms.labels}
        self._revised_at[key] = time.monotonic()
        if gone:  # by themselves, since one command holds few labels, and so that they go first
            status = await self._authority.revise(key.id, workspace=key.workspace, labels=gone)
            return await self._cell.catch_up(status)
        try:
            status = await self._authority.revise(**changes, labels=terms.labels)
        except Refused as refusal:
            was = row.revision.policy_digest
            if refusal.reason == Reason.QUOTA_EXCEEDED and was not in (None, digest_of(WITHDRAWN)):
                changes["policy"] = WITHDRAWN
                await self._authority.revise(**changes)
            if refusal.reason != Reason.STALE_REVISION:
                raise
            return await self._cell.catch_up()
        return await self._cell.catch_up(status)

    async def _suspend_if_idle(self, run: dict[str, Any], row: rows.Sandbox) -> None:
        try:
            status = await self._authority.suspend(**run, if_idle_since=idle_since_ms(row))
        except Refused as refusal:
            if refusal.reason != Reason.NOT_IDLE:
                raise
            return await self._cell.catch_up()
        return await self._cell.catch_up(status)

    def _awake_for_s(self, key: SandboxKey, row: rows.Sandbox | None) -> float:
        """New terms start the idle time again, or a claim would find its sandbox suspended."""
        activity = row.session.activity if row and row.session else None
        if not (activity and activity.advised_s and key in self._revised_at):
            return 0
        return self._revised_at[key] + activity.advised_s - time.monotonic()

    def _set_timers(self, key: SandboxKey, view: View) -> None:
        ends = view.sandbox.spec.shutdown_time, view.pod and view.pod.metadata.deletion_timestamp
        waits_s = [(at - view.now).total_seconds() for at in ends if at]
        for seconds in (*waits_s, self._awake_for_s(key, view.row)):
            if seconds > 0:
                self.queue.add_after(key, seconds)

    async def _require_governed(self, key: SandboxKey, view: View) -> None:
        own, version = view.sandbox.metadata, view.sandbox.version
        if view.pod is None and view.sandbox.status.pod_ips and not own.deletion_timestamp:
            if self._ungoverned_at.get(key) != version:
                pod = await self._cluster.pods.refresh(own.namespace, own.name)
                if pod is None or names.SANDBOX in pod.metadata.labels:
                    return
                self._ungoverned_at[key] = version
            why = "its pod is older than the label, and has no runtime; delete the pod"
            raise Waiting("ungoverned", why)

    def _forget(self, key: SandboxKey) -> None:
        self._revised_at.pop(key, None)
        self._ungoverned_at.pop(key, None)
        self.queue.cancel_timer(key)

    async def _delete_if_orphaned(self, key: SandboxKey) -> None:
        row, namespace = self._cell.row(key), self._cluster.namespaces.by_uid.get(key.workspace)
        is_ours = namespace is not None and self._cell.has_workspace(key.workspace)
        if namespace and is_ours and row and row.goal is not Phase.DELETED:
            if key.id not in await self._uids.read(namespace.metadata.name):
                await self._delete(key, "its Sandbox no longer exists")
            elif row.goal is not Phase.STOPPED and key.id in self._cluster.sandboxes.by_uid:
                await self._revoke_if_opted_out(key, namespace.metadata.name, row)

    async def _revoke_if_opted_out(
        self, key: SandboxKey, namespace: str, row: rows.Sandbox
    ) -> None:
        """Its label, its finalizer and its governed pod have all been removed."""
        with suppress(KeyError):
            name = self._cluster.sandboxes.by_uid[key.id].metadata.name
            await self._cluster.sandboxes.refresh(namespace, name)
        if self._cluster.sandbox(key) is None:
            run, why = row.generation, "its Sandbox is no longer governed"
            await self._authority.revoke(
                key.id, workspace=key.workspace, generation=run, reason=why
            )

    async def _delete(self, key: SandboxKey, why: str) -> None:
        status = await self._authority.delete(key.id, workspace=key.workspace, reason=why)
        await self._cell.catch_up(status)

    async def _note(self, view: View, note: str | None, spec: dict[str, Any] | None = None) -> None:
        await self._patch(view, {"annotations": {names.SUSPENDED: note}}, spec)

    async def _patch(
        self, view: View, metadata: dict[str, Any], spec: dict[str, Any] | None = None
    ) -> None:
        changes = {"metadata": metadata} | ({"spec": spec} if spec else {})
        self._cluster.sandboxes.note(await self._cluster.api.patch(view.sandbox, changes))
