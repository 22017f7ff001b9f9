"""What the webhook does to a pod, and which pods it refuses."""

from copy import deepcopy
from dataclasses import replace

import pytest

from coordinator import InvalidInput, SigningKey
from coordinator.cli import load_command
from coordinator.controller import names
from coordinator.controller.injection import RuntimeSettings, Spiffe, check_injected, inject
from coordinator.controller.objects import Requirement, Selector
from coordinator.controller.policies import verdict
from coordinator.protocol.values import SandboxKey

KEY = str(SigningKey.generate().public)
SETTINGS = RuntimeSettings("image", "bundle", "default", [KEY])
OWN = SandboxKey("workspace", "sandbox")
AGENT = {"name": "agent", "command": ["python"], "args": ["agent.py"]}
TOKEN = {"projected": {"sources": [{"serviceAccountToken": {"audience": names.AUDIENCE}}]}}


def governed(mode="run", agent=(), annotations=(), labels=(), settings=SETTINGS, **spec):
    spec = {"containers": [AGENT | dict(agent)], **spec}
    pod = deepcopy(
        {"metadata": {"annotations": dict(annotations), "labels": dict(labels)}, "spec": spec}
    )
    inject(pod, mode, OWN, [KEY], settings)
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


def test_the_runtimes_images_are_pulled_and_sized_as_the_chart_says():
    sizes = {"limits": {"cpu": "500m"}}
    settings = replace(SETTINGS, pull_policy="Never", pull_secrets="ab", sidecar_resources=sizes)
    spec = governed("sidecar", settings=settings, imagePullSecrets=[{"name": "b"}])["spec"]
    assert spec["imagePullSecrets"] == [{"name": "b"}, {"name": "a"}]
    [runtime] = spec["initContainers"]
    assert (runtime["imagePullPolicy"], runtime["resources"]) == ("Never", sizes)
    assert governed(settings=settings)["spec"]["volumes"][-1]["image"]["pullPolicy"] == "Never"


@pytest.mark.parametrize("mode", ["run", "sidecar"])
@pytest.mark.parametrize(
    ("added", "cause"),
    [
        ({"securityContext": {"capabilities": {"add": ["NET_ADMIN"]}}}, "NET_ADMIN"),
        ({"volumeMounts": [{"name": "coordinator-state", "mountPath": "/s"}]}, "starts with"),
    ],
)
def test_what_a_later_webhook_adds_is_judged_too(mode, added, cause):
    check_injected(pod := governed(mode, initContainers=[{"name": "setup"}]), OWN, SETTINGS)
    with pytest.raises(InvalidInput, match="only the controller sets the labels"):
        check_injected(pod, OWN._replace(workspace="another"), SETTINGS)
    pod["spec"]["initContainers"].insert(0, {"name": "mesh", **added})
    with pytest.raises(InvalidInput, match=cause):
        check_injected(pod, OWN, SETTINGS)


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
        ({"labels": {names.ROLE: "worker"}}, "only the controller sets"),
        ({"volumes": [{"hostPath": {"path": "/run"}}]}, "hostPath"),
        ({"volumes": [{"csi": {"driver": "csi.spiffe.io"}}]}, "of its own from csi.spiffe.io"),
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
    found, message = verdict(document)
    assert (found, "--" in message) == (reason, False)
