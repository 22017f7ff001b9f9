"""The controller's copy of the cluster."""

from typing import Any

from coordinator.controller import names
from coordinator.controller.api_server import ApiServer
from coordinator.controller.informer import Informer
from coordinator.controller.objects import (
    Namespace,
    NetworkPolicy,
    Pod,
    Sandbox,
    SandboxPolicy,
    SandboxSession,
)
from coordinator.protocol.values import SandboxKey


class Cluster:
    def __init__(self, api: ApiServer) -> None:
        self.api = api
        self.namespaces = Informer(api, Namespace)
        self.sandboxes = Informer(api, Sandbox)
        self.pods = Informer(api, Pod, names.SANDBOX)
        self.policies = Informer(api, SandboxPolicy)
        self.sessions = Informer(api, SandboxSession)
        self.network_policies = Informer(api, NetworkPolicy)
        self.informers: tuple[Informer[Any], ...] = (
            *(self.namespaces, self.sandboxes, self.pods),
            *(self.policies, self.sessions, self.network_policies),
        )

    def key_of(self, sandbox: Sandbox) -> SandboxKey | None:
        """Return its names in the cell, if it is governed. One that has been stays so."""
        own = sandbox.metadata
        if (namespace := self.namespaces.get("", own.namespace)) is None:
            return None
        opted_in = names.RUNTIME in namespace.metadata.labels or names.RUNTIME in sandbox.labels
        is_governed = opted_in or names.FINALIZER in own.finalizers or self.pod_of(sandbox)
        return SandboxKey(namespace.metadata.uid, own.uid) if is_governed else None

    def sandbox(self, key: SandboxKey) -> Sandbox | None:
        found = self.sandboxes.by_uid.get(key.id)
        return found if found and self.key_of(found) == key else None

    def pod_of(self, sandbox: Sandbox) -> Pod | None:
        """Return the pod that it controls, if the webhook gave that a runtime."""
        own = sandbox.metadata
        pod = self.pods.get(own.namespace, own.name)
        return pod if pod and pod.metadata.controller_of_kind("Sandbox") == own.uid else None
