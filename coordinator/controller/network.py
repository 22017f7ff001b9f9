"""The NetworkPolicy that gives governed pods no egress, and the others that would undo it."""

from collections.abc import Sequence
from http import HTTPStatus

from coordinator.controller import names
from coordinator.controller.api_server import ApiServer, ignoring
from coordinator.controller.cluster import Cluster
from coordinator.controller.objects import NetworkPolicy, NetworkPolicySpec, Selector


def default_deny(peer_namespaces: Sequence[str]) -> NetworkPolicySpec:
    def one_of(key: str, *values: str) -> object:
        return {"matchExpressions": [{"key": key, "operator": "In", "values": [*values]}]}

    peers = {
        "namespaceSelector": one_of("kubernetes.io/metadata.name", *peer_namespaces),
        "podSelector": one_of(names.ROLE, "controller", "supervisor"),
    }
    return NetworkPolicySpec(
        pod_selector=Selector(match_labels={names.ROLE: "sandbox"}),
        policy_types=("Ingress", "Egress"),
        ingress=[{"from": [peers], "ports": [{"port": names.RUNTIME_PORT, "protocol": "TCP"}]}],
    )


async def ensure(
    api: ApiServer, found: NetworkPolicy | None, namespace: str, wanted: NetworkPolicySpec
) -> None:
    if found is None or found.spec != wanted:
        metadata = {"namespace": namespace, "name": names.NETWORK_POLICY}
        with ignoring(*([] if found else [HTTPStatus.CONFLICT])):  # another call has just made it
            await api.write(NetworkPolicy, found, {"metadata": metadata, "spec": wanted})


def opened_by(cluster: Cluster, namespace: str, labels: dict[str, str]) -> str | None:
    """Name a NetworkPolicy that allows egress from a governed pod.

    `coordinator run` is no exception, since it runs in the tenant's image and environment.
    """
    for each in cluster.network_policies.within(namespace):
        allows = each.spec.egress and "Egress" in each.spec.policy_types
        is_ours = each.metadata.name == names.NETWORK_POLICY  # which is about to be put back
        if allows and not is_ours and each.spec.pod_selector.matches(labels):
            return each.metadata.name
    return None


def opening(name: str) -> str:
    return (
        f"NetworkPolicy {name} allows egress from its pod; if a SandboxTemplate made that, set its "
        "networkPolicyManagement to Unmanaged"
    )
