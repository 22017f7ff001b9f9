"""Give each governed namespace its workspace and its NetworkPolicy, and delete orphans."""

from coordinator.controller import names, network
from coordinator.controller.cell import Cell
from coordinator.controller.cluster import Cluster
from coordinator.controller.objects import Namespace, NetworkPolicySpec
from coordinator.controller.shared_reads import SharedReads
from coordinator.controller.work_queue import WorkQueue


class Tenants:
    def __init__(self, cluster: Cluster, cell: Cell, default_deny: NetworkPolicySpec) -> None:
        self._cluster, self._cell, self._default_deny = cluster, cell, default_deny
        self._uids = SharedReads(cluster.namespaces.uids)
        self.queue = WorkQueue[str](self._reconcile, lambda _: None)
        """Its keys are namespaces' UIDs."""

    def _is_governed(self, namespace: Namespace) -> bool:
        own, cluster = namespace.metadata, self._cluster
        sandboxes = cluster.sandboxes.within(own.name)
        return names.RUNTIME in own.labels or any(map(cluster.key_of, sandboxes))

    async def _reconcile(self, uid: str) -> None:
        cluster, cell = self._cluster, self._cell
        if (namespace := cluster.namespaces.by_uid.get(uid)) is None:
            if cell.has_workspace(uid) and uid not in await self._uids.read(""):
                await cell.authority.delete_workspace(uid, reason="its namespace no longer exists")
                await cell.catch_up()
            return
        own = namespace.metadata
        if own.deletion_timestamp or not self._is_governed(namespace):
            return
        found = cluster.network_policies.get(own.name, names.NETWORK_POLICY)
        await network.ensure(cluster.api, found, own.name, self._default_deny)
        if not cell.has_workspace(uid):
            template = own.labels.get(names.TEMPLATE, "default")
            await cell.authority.create_workspace(uid, template, reason=f"namespace {own.name}")
            await cell.catch_up()
