"""Connect the watches and the log to the reconcilers.

Any number of controllers may run at once, with no leader. Each command is safe to repeat, and each
write to Kubernetes names the version that it replaces.
"""

import asyncio
import ssl
from collections.abc import Iterable, Sequence
from contextlib import suppress

from coordinator.controller import names, network
from coordinator.controller.cell import Cell
from coordinator.controller.cluster import Cluster
from coordinator.controller.informer import log
from coordinator.controller.injection import RuntimeSettings
from coordinator.controller.objects import (
    Namespace,
    NetworkPolicy,
    Object,
    Sandbox,
    SandboxPolicy,
    SandboxSession,
)
from coordinator.controller.policies import Policies
from coordinator.controller.reports import SETTLE_S, Reports
from coordinator.controller.sandboxes import Sandboxes
from coordinator.controller.tenants import Tenants
from coordinator.controller.webhook import Webhook
from coordinator.controller.work_queue import Waiting
from coordinator.protocol.enums import Phase
from coordinator.protocol.values import SandboxKey
from coordinator.proxy.policy.hosts import Destination
from coordinator.tasks import background
from coordinator.telemetry.export import Checks

RESYNC_S = 60.0
"""How often everything is compared again. That asks nothing of the API server."""
RESYNC_AT_ONCE, RESYNC_REST_S = 50, 0.02
"""A change that comes meanwhile waits behind no more than these."""
POLL_S = 0.1


class Controller:
    def __init__(
        self, cluster: Cluster, cell: Cell, settings: RuntimeSettings, peers: Sequence[str]
    ) -> None:
        """`peers` are the namespaces of the supervisors and the controllers."""
        self._cluster, self._cell, deny = cluster, cell, network.default_deny(peers)
        self._webhook = Webhook(cluster, cell, settings, deny)
        self._tenants, self._policies = Tenants(cluster, cell, deny), Policies(cluster)
        self._sandboxes = Sandboxes(cluster, cell)
        self._reports = Reports(cluster, self._sandboxes.view, self._problem)
        self._known_workspaces: set[str] = set()

    async def run(self, address: Destination, tls: ssl.SSLContext, checks: Checks) -> None:
        informers, parts = self._cluster.informers, (self._tenants, self._policies, self._sandboxes)
        async with background(self._cell.follower.run(), *(each.run() for each in informers)):
            for each in informers:
                await each.has_listed.wait()
            self._follow_changes()
            queues = (each.queue.run() for each in (*parts, self._reports))
            async with self._webhook.listening(address, tls), background(*queues):
                # An outage of Kafka does not take the webhook out of its Service.
                checks["kubernetes"] = lambda: all(each.is_watching for each in informers)
                log.info("listening on %s as %s", address, self._cell.key.public)
                await self._resync_all()

    def _follow_changes(self) -> None:
        cluster = self._cluster
        cluster.namespaces.on_change = self._on_namespace
        cluster.sandboxes.on_change = self._on_sandbox
        cluster.pods.on_change = self._on_pod
        cluster.policies.on_change = self._on_policy
        cluster.sessions.on_change = self._on_session
        cluster.network_policies.on_change = self._on_network_policy
        self._cell.on_change = self._on_row
        self._tenants.queue.on_done = self._on_tenant
        self._sandboxes.queue.on_done = lambda key: self._reports.queue.add_after(key, SETTLE_S)

    async def _resync_all(self) -> None:
        """Also do so at once when the log can be read again, which may be from a snapshot."""
        follower, loop = self._cell.follower, asyncio.get_running_loop()
        while True:
            due_at, was_following = loop.time() + RESYNC_S, follower.following
            await self._resync()
            while loop.time() < due_at and follower.following == was_following:  # noqa: ASYNC110
                await asyncio.sleep(1 if was_following else POLL_S)

    async def _resync(self) -> None:
        cluster, cell = self._cluster, self._cell
        for policy in cluster.policies.by_uid.values():
            self._policies.queue.add((policy.metadata.namespace, policy.metadata.name))
        try:
            self._known_workspaces = own = set(cell.workspaces())
        except Waiting:
            return
        for uid in own | cluster.namespaces.by_uid.keys():
            self._tenants.queue.add(uid)
        rows = cell.state.sandboxes.items()
        in_the_cell = [k for k, row in rows if k.workspace in own and row.goal is not Phase.DELETED]
        governed = filter(None, map(cluster.key_of, cluster.sandboxes.by_uid.values()))
        for number, key in enumerate(dict.fromkeys([*governed, *in_the_cell]), 1):
            self._sandboxes.queue.add(key)
            if number % RESYNC_AT_ONCE == 0:
                await asyncio.sleep(RESYNC_REST_S)

    def _add(self, sandboxes: Iterable[Sandbox]) -> None:
        for key in filter(None, map(self._cluster.key_of, sandboxes)):
            self._sandboxes.queue.add(key)

    def _workspace_of(self, changed: Object) -> str | None:
        namespace = self._cluster.namespaces.get("", changed.metadata.namespace)
        return namespace.metadata.uid if namespace else None

    def _on_namespace(self, namespace: Namespace) -> None:
        self._tenants.queue.add(namespace.metadata.uid)
        self._add(self._cluster.sandboxes.within(namespace.metadata.name))

    def _on_tenant(self, uid: str) -> None:
        if uid in self._known_workspaces:
            return
        with suppress(Waiting):
            if self._cell.has_workspace(uid):
                self._known_workspaces.add(uid)
        if namespace := self._cluster.namespaces.by_uid.get(uid):
            self._add(self._cluster.sandboxes.within(namespace.metadata.name))

    def _on_sandbox(self, sandbox: Sandbox) -> None:
        if workspace := self._workspace_of(sandbox):
            is_known = workspace in self._known_workspaces
            if is_known or self._cluster.key_of(sandbox):
                self._sandboxes.queue.add(SandboxKey(workspace, sandbox.metadata.uid))
                if not is_known:
                    self._tenants.queue.add(workspace)

    def _on_pod(self, pod: Object) -> None:
        if sandbox := self._cluster.sandboxes.get(pod.metadata.namespace, pod.metadata.name):
            self._on_sandbox(sandbox)

    def _on_policy(self, policy: SandboxPolicy) -> None:
        own = policy.metadata
        self._policies.queue.add((own.namespace, own.name))
        near = self._cluster.sandboxes.within(own.namespace)
        self._add(each for each in near if each.labels.get(names.POLICY) == own.name)

    def _on_session(self, session: SandboxSession) -> None:
        """Two controllers may word one problem differently, and must not keep correcting it."""
        key = SandboxKey(session.status.workspace, session.status.sandbox)
        is_gone = session.metadata.uid not in self._cluster.sessions.by_uid
        with suppress(Waiting):
            if is_gone or ((row := self._cell.row(key)) and row.version > session.status.version):
                self._reports.queue.add_after(key, SETTLE_S)

    def _on_network_policy(self, changed: NetworkPolicy) -> None:
        if changed.metadata.name != names.NETWORK_POLICY:
            self._add(self._cluster.sandboxes.within(changed.metadata.namespace))
        elif workspace := self._workspace_of(changed):
            self._tenants.queue.add(workspace)

    def _on_row(self, key: SandboxKey) -> None:
        if key.workspace in self._cluster.namespaces.by_uid:
            self._sandboxes.queue.add(key)

    def _problem(self, key: SandboxKey) -> Waiting | None:
        own = self._sandboxes.queue.problems.get(key)
        return own or self._tenants.queue.problems.get(key.workspace)
