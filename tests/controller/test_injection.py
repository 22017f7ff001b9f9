"""What the webhook does to a pod, and which pods it refuses."""

from copy import deepcopy
from dataclasses import replace

import pytest

from coordinator import InvalidInput, SigningKey
from coordinator.cli import load_command
from coordinator.controller import names
from coordinator.controller.injection import RuntimeSettings, Spiffe, inject
from coordinator.controller.objects import Requirement, Selector
from coordinator.controller.policies import verdict
from coordinator.protocol.values import SandboxKey

KEY = str(SigningKey.generate().public)
SETTINGS = RuntimeSettings("image", "bundle", "default", [KEY])
AGENT = {"name": "agent", "command": ["python"], "args": ["agent.py"]}
TOKEN = {"projected": {"sources": [{"serviceAccountToken": {"audience": names.AUDIENCE}}]}}


def governed(mode="run", agent=(), annotations=(), settings=SETTINGS, **spec):
    spec = {"containers": [AGENT | dict(agent)], **spec}
    pod = deepcopy({"metadata": {"annotations": dict(annotations)}, "spec": spec})
    inject(pod, mode, SandboxKey("workspace", "sandbox"), [KEY], settings)
    return pod


def mounted(container):
    return {each["name"].removeprefix("coordinator-") for each in container.get("volumeMounts", ())}


def test_only_the_runtimes_container_gets_its_key_its_token_and_the_workload_api():
    settings = replace(SETTINGS, spiffe=Spiffe("sts", "csi.spiffe.io", "agent.sock"))
    spec = governed("sidecar", settings=settings, initContainers=[{"name": "setup"}])["spec"]
    runtime, setup = spec["initContainers"]
    assert mounted(runtime) == {"state", "token", "roots", "spiffe"}
    assert mounted(setup) == mounted(spec["containers"][0]) == {"roots"}
    words = [each.replace("$(COORDINATOR_POD_IP)", "10.0.0.1") for each in runtime["args"][1:]]
    given = load_command("runtime").make_context("runtime", words).params
    assert (str(given["listen"]), given["spiffe_socket"].name) == ("10.0.0.1:7443", "agent.sock")


@pytest.mark.parametrize(
    ("changes", "is_unconfined"),
    [
        ({}, False),
        ({"initContainers": [{"name": "setup"}]}, True),
        ({"agent": {"livenessProbe": {"exec": {}}}}, True),
        ({"agent": {"lifecycle": {"preStop": {"exec": {}}, "stopSignal": "SIGINT"}}}, True),
        ({"mode": "sidecar"}, True),
    ],
)
def test_a_pod_is_marked_if_anything_in_it_runs_outside_the_confinement(changes, is_unconfined):
    assert (names.UNCONFINED in governed(**changes)["metadata"]["labels"]) == is_unconfined


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mode": "true"}, "must be `run` or `sidecar`"),
        ({"hostNetwork": True}, "hostNetwork"),
        ({"mode": "sidecar", "shareProcessNamespace": True}, "shareProcessNamespace"),
        ({"agent": {"securityContext": {"privileged": True}}}, "privileged"),
        ({"agent": {"securityContext": {"capabilities": {"add": ["cap_net_admin"]}}}}, "NET_ADMIN"),
        (
            {"agent": {"volumeMounts": [{"name": "coordinator-token", "mountPath": "/t"}]}},
            "starts with",
        ),
        (
            {"agent": {"volumeMounts": [{"name": "a", "mountPath": "/.coordinator-runtime/bin"}]}},
            "mounted at",
        ),
        ({"volumes": [TOKEN]}, "a token of its own"),
        ({"agent": {"command": None}}, "needs a `command`"),
        ({"agent": {"readinessProbe": {"httpGet": {}}}}, "could never pass"),
        ({"annotations": {names.CONTAINER: "other"}}, "no container of that name"),
        ({"annotations": {names.EXPOSE: "80 --no-exec"}}, "must be ports"),
    ],
)
def test_a_pod_that_could_not_be_governed_is_refused_with_the_cause(changes, cause):
    with pytest.raises(InvalidInput, match=cause):
        governed(**changes)


@pytest.mark.parametrize(
    ("operator", "values", "matches"),
    [
        ("In", ("1",), [True, False, False]),
        ("NotIn", ("1",), [False, True, True]),
        ("Exists", (), [True, True, False]),
        ("DoesNotExist", (), [False, False, True]),
    ],
)
def test_a_selector_matches_as_kubernetes_does(operator, values, matches):
    selector = Selector(match_expressions=(Requirement(key="a", operator=operator, values=values),))
    assert [selector.matches(labels) for labels in ({"a": "1"}, {"a": "2"}, {})] == matches


@pytest.mark.parametrize(
    ("document", "reason"),
    [
        (b'{"version":1}', "Valid"),
        (b'{"version":1,"network_policies":{"a":{"binaries":[{"path":"/a"}]}}}', "OnlyForRun"),
        (b'{"version":1,"network_policy":{}}', "Invalid"),
        (b"{}", "Invalid"),
        (b" " * 300_000, "Invalid"),
    ],
    ids=range(5),
)
def test_a_policys_verdict(document, reason):
    assert verdict(document)[0] == reason
