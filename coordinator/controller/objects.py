"""The parts of Kubernetes objects that the controller reads. The rest is never kept."""

from datetime import UTC, datetime
from functools import cached_property
from typing import Any, ClassVar

import msgspec
from msgspec import Struct, field

from coordinator.controller import names
from coordinator.protocol.values import digest_of
from coordinator.proxy.policy.hosts import Destination

SANDBOXES_GROUP = "agents.x-k8s.io"


class _Part(Struct, rename="camel", kw_only=True, frozen=True, omit_defaults=True):
    pass


class Owner(_Part, frozen=True):
    api_version: str
    kind: str
    uid: str
    controller: bool = False


class Metadata(_Part, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = "0"
    generation: int = 0
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    finalizers: tuple[str, ...] = ()
    owner_references: tuple[Owner, ...] = ()

    def controller_of_kind(self, kind: str) -> str | None:
        """Return the UID of the object of agent-sandbox's that controls this one."""
        for each in self.owner_references:
            group = each.api_version.partition("/")[0].removeprefix("extensions.")
            if each.controller and (group, each.kind) == (SANDBOXES_GROUP, kind):
                return each.uid
        return None


class Condition(_Part, frozen=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    observed_generation: int = 0
    last_transition_time: str | None = None


class Object(_Part, frozen=True):
    API_VERSION: ClassVar[str]
    KIND: ClassVar[str]
    PLURAL: ClassVar[str]

    metadata: Metadata

    @property
    def version(self) -> int:
        return int(self.metadata.resource_version)

    @classmethod
    def path(cls, namespace: str = "", name: str = "") -> str:
        root = f"/apis/{cls.API_VERSION}" if "/" in cls.API_VERSION else f"/api/{cls.API_VERSION}"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{root}{scope}/{cls.PLURAL}{name and '/'}{name}"

    def reference(self) -> dict[str, str]:
        own = self.metadata
        return {"apiVersion": self.API_VERSION, "kind": self.KIND, "name": own.name, "uid": own.uid}


class Namespace(Object, frozen=True):
    API_VERSION, KIND, PLURAL = "v1", "Namespace", "namespaces"


class PodTemplate(_Part, frozen=True):
    metadata: Metadata = Metadata()


class SandboxSpec(_Part, frozen=True):
    pod_template: PodTemplate = PodTemplate()
    operating_mode: str = "Running"
    shutdown_text: str | None = field(name="shutdownTime", default=None)

    @property
    def shutdown_time(self) -> datetime | None:
        """The API server accepts times that Python does not, as in year 0. Those have passed."""
        if self.shutdown_text is None:
            return None
        try:
            return datetime.fromisoformat(self.shutdown_text.upper()).astimezone(UTC)
        except (ValueError, OverflowError):
            return datetime.fromtimestamp(0, UTC)


class SandboxStatus(_Part, frozen=True):
    conditions: tuple[Condition, ...] = ()
    pod_ips: tuple[str, ...] = field(name="podIPs", default=())


class Sandbox(Object, frozen=True):
    API_VERSION, KIND, PLURAL = f"{SANDBOXES_GROUP}/v1beta1", "Sandbox", "sandboxes"

    spec: SandboxSpec = SandboxSpec()
    status: SandboxStatus = SandboxStatus()

    @property
    def labels(self) -> dict[str, str]:
        """A claim's labels are on the pod's template. The Sandbox's own override them."""
        return self.spec.pod_template.metadata.labels | self.metadata.labels

    @property
    def annotations(self) -> dict[str, str]:
        return self.spec.pod_template.metadata.annotations | self.metadata.annotations

    @property
    def is_unclaimed(self) -> bool:
        return self.metadata.controller_of_kind("SandboxWarmPool") is not None


class PodSpec(_Part, frozen=True):
    node_name: str | None = None


class PodStatus(_Part, frozen=True):
    phase: str = "Pending"
    pod_ip: str | None = field(name="podIP", default=None)


class Pod(Object, frozen=True):
    API_VERSION, KIND, PLURAL = "v1", "Pod", "pods"

    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def address(self) -> Destination | None:
        """On a dual-stack cluster, it is in the first family."""
        return Destination(self.status.pod_ip, names.RUNTIME_PORT) if self.status.pod_ip else None


class Requirement(_Part, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def holds(self, labels: dict[str, str]) -> bool:
        is_there = self.key in labels and (not self.values or labels[self.key] in self.values)
        return is_there == (self.operator in ("In", "Exists"))


class Selector(_Part, frozen=True):
    match_labels: dict[str, str] = field(default_factory=dict)
    match_expressions: tuple[Requirement, ...] = ()

    def matches(self, labels: dict[str, str]) -> bool:
        expressed = all(each.holds(labels) for each in self.match_expressions)
        return expressed and self.match_labels.items() <= labels.items()


class NetworkPolicySpec(_Part, frozen=True):
    pod_selector: Selector = Selector()
    policy_types: tuple[str, ...] = ()
    ingress: list[Any] = field(default_factory=list)
    egress: list[Any] = field(default_factory=list)


class NetworkPolicy(Object, frozen=True):
    API_VERSION, KIND, PLURAL = "networking.k8s.io/v1", "NetworkPolicy", "networkpolicies"

    spec: NetworkPolicySpec


class PolicyStatus(_Part, frozen=True):
    conditions: tuple[Condition, ...] = ()


class SandboxPolicy(Object, frozen=True, dict=True):
    API_VERSION, KIND, PLURAL = f"{names.GROUP}/v1", "SandboxPolicy", "sandboxpolicies"

    spec: dict[str, Any] = field(default_factory=dict)
    status: PolicyStatus = PolicyStatus()

    @cached_property
    def document(self) -> bytes:
        try:
            return msgspec.json.encode(self.spec, order="sorted")
        except RecursionError:
            return b'"too deeply nested"'

    @cached_property
    def digest(self) -> bytes:
        return digest_of(self.document)


class SessionStatus(_Part, frozen=True):
    phase: str = ""
    owner: str | None = None
    epoch: int | None = None
    reason: str | None = None
    message: str | None = None
    workspace: str = ""
    sandbox: str = ""
    generation: str | None = None
    policy_revision: int | None = None
    version: int = 0


class SandboxSession(Object, frozen=True):
    API_VERSION, KIND, PLURAL = f"{names.GROUP}/v1", "SandboxSession", "sandboxsessions"

    status: SessionStatus = SessionStatus()
