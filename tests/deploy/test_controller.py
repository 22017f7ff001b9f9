"""A Sandbox's whole life, with agent-sandbox's own controller and the installed chart."""

import asyncio
import json
import ssl
import time
from datetime import UTC, datetime
from http import HTTPStatus

import httpx
import pytest

from coordinator import Authority, Operator, Refused
from coordinator.controller import names
from coordinator.controller.api_server import ApiError
from coordinator.controller.informer import Informer
from coordinator.controller.objects import NetworkPolicy, Pod, Sandbox, SandboxPolicy
from coordinator.dev.demo.proxy.upstream import NAME
from coordinator.dev.local.processes import free_port
from coordinator.protocol import tokens
from coordinator.protocol.claims import Bearer
from tests.deploy.governed import Governed
from tests.real.conftest import session_stack, stack, until  # noqa: F401

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(1800)]

EXTENSIONS = "extensions.agents.x-k8s.io/v1beta1"
TEAM = "sandbox.users.io/team"


async def apply_a_sandbox(k):
    k.workspace = await k.add_namespace("agents")
    await k.cluster.apply([k.sandbox("box")], "agents")
    await k.session("agents", "box", phase="active", reason="no_policy")
    await k.set_policy("agents")
    k.first = await k.session("agents", "box", phase="active", reason=None, workspace=k.workspace)
    pod = await k.agent("box")
    assert (k.first["generation"], await k.curl("box"), await k.curl("box", "POST")) == (
        pod.uid,
        200,
        403,
    )
    for secret in ("token/token", "state/key.pem"):
        assert "Permission denied" in await pod.shell(
            f"cat {pod.folder}/volumes/coordinator-{secret}"
        )
    key = (pod.folder / "volumes" / "coordinator-state" / "key.pem").read_text().splitlines()[1]
    stored = await k.kubectl(
        "get", "secrets,configmaps,pods,sandboxes,sandboxsessions,events", "-A", "-ojson"
    )
    assert key not in stored.stdout
    closed = (await k.read(NetworkPolicy.path("agents", names.NETWORK_POLICY)))["spec"]
    assert ("egress" in closed, closed["policyTypes"]) == (False, ["Ingress", "Egress"])
    print(shown := (await k.kubectl("get", "sandboxsessions", "-nagents")).stdout)
    assert shown.split()[6:9] == ["box", "active", k.first["owner"]]


async def edit_the_policy(k):
    await k.set_policy("agents", access="full")
    await k.session("agents", "box", policyRevision=k.first["policyRevision"] + 1)
    assert await k.curl("box", "POST") == 200
    await k.set_policy("agents", access="everything")
    frozen = await k.session("agents", "box", phase="pending", reason="policy_rejected")

    async def complaint():
        [condition] = (await k.read(SandboxPolicy.path("agents", "reader")))["status"]["conditions"]
        return condition["status"] == "False" and condition["message"]

    print(said := await until(complaint))
    assert ("access" in said, "access" in frozen["message"]) == (True, True)
    await k.kubectl("delete", "sandboxpolicy", "reader", "-nagents")
    await k.session("agents", "box", phase="pending", reason="no_policy")
    await k.set_policy("agents")
    await k.session("agents", "box", phase="active", reason=None)
    assert [await k.curl("box", method) for method in ("GET", "POST")] == [200, 403]


async def suspend_and_resume_at_another_address(k):
    pod, before = await k.agent("box"), k.row(k.first)
    pod.children["agent"].stdin.write(
        b"trap 'touch saved; exit' TERM; touch ready; while sleep 0.1; do :; done\n"
    )
    pod.children["agent"].stdin.flush()
    await until((pod.folder / "agent" / "ready").exists)
    await k.change("agents", "box", operatingMode="Suspended")
    await k.session("agents", "box", phase="suspended", owner=None)
    assert (pod.folder / "agent" / "saved").exists()
    async with k.controller_killed():
        await k.change("agents", "box", operatingMode="Running")
    await k.session("agents", "box", phase="active", generation=k.first["generation"])
    after = k.row(k.first)
    assert (after.runtime_key, after.runtime_address) != (
        before.runtime_key,
        before.runtime_address,
    )
    assert (after.has_retired(before.runtime_key), await k.curl("box")) == (True, 200)


async def restart_the_container_and_then_replace_the_pod(k):
    pod, before = await k.agent("box"), k.row(k.first)
    (child := pod.children["agent"]).kill()
    await until(lambda: pod.children["agent"] is not child)
    assert (await k.curl("box"), k.row(k.first).runtime_key) == (200, before.runtime_key)
    k.kubelet.next_address = "::1"
    await k.kubectl("delete", "pod", "box", "-nagents")
    await until(lambda: (new := k.kubelet.named("box")) and new is not pod)
    await k.session("agents", "box", phase="active", generation=(await k.agent("box")).uid)
    assert (k.row(k.first).runtime_address, await k.curl("box")) == ("[::1]:7443", 200)
    assert k.first["generation"] in k.row(k.first).retired
    print(*(events := await k.events("agents", "box")), sep="\n")
    assert {"active", "suspended", "pending:"} <= {each.split()[0] for each in events}


async def upgrade_the_chart_with_a_secret(k):
    await k.kubectl(
        "create",
        "secret",
        "generic",
        "coordinator-credentials",
        "-ncoordinator",
        "--from-literal=token=of-team-a",
    )
    provider = {
        "workspace": k.workspace,
        "labels": {TEAM: "a"},
        "key": "API_TOKEN",
        "file": "token",
    }
    provider["endpoints"] = [{"host": NAME, "port": k.upstream.port}]
    controller, keys = k.controller, dict(k.state.keys)
    await k.helm("upgrade", credentials={"settings": {"providers": {"api": provider}}})
    await k.kubectl(
        "wait", "--for=condition=Complete", "job/cell-bootstrap-2", "-ncoordinator", "--timeout=60s"
    )
    await k.kubelet.named("cell-credentials").write_volumes()
    assert (k.controller, k.state.keys) == (controller, keys)


async def claim_from_a_warm_pool(k):
    def extension(kind, name, **spec):
        return {"apiVersion": EXTENSIONS, "kind": kind, "metadata": {"name": name}, "spec": spec}

    labels = {TEAM: "a", names.POLICY: "reader"}
    template = k.sandbox("warm")["spec"]["podTemplate"]
    pool = extension("SandboxWarmPool", "warm", replicas=1, sandboxTemplateRef={"name": "warm"})
    await k.cluster.apply(
        [
            extension(
                "SandboxTemplate", "warm", podTemplate=template, networkPolicyManagement="Unmanaged"
            ),
            pool,
        ],
        "agents",
    )
    name = (await k.agent("warm")).name
    waiting = await k.session("agents", name, phase="active", reason="unclaimed")
    assert (k.row(waiting).revision.policy_digest, k.row(waiting).labels) == (None, ())
    await k.kubectl("wait", "--for=condition=Ready", f"sandbox/{name}", "-nagents", "--timeout=60s")
    claim = extension(
        "SandboxClaim",
        "mine",
        warmPoolRef={"name": "warm"},
        additionalPodMetadata={"labels": labels},
    )
    await k.cluster.apply([claim], "agents")
    await k.session("agents", name, phase="active", reason=None, epoch=waiting["epoch"])
    assert (await k.curl(name), dict(k.row(waiting).labels)) == (200, labels)
    assert k.upstream.seen[-1]["headers"]["authorization"] == "Bearer of-team-a"
    await k.kubectl("delete", "sandboxwarmpool/warm", "sandboxclaim/mine", "-nagents")
    await until(lambda: k.row(waiting).phase == "deleted")


async def sleep_when_idle_and_wake_for_a_request(k):
    port = free_port()
    sleeper = k.sandbox("sleeper", annotations={names.SUSPEND_AFTER_IDLE: "2s"})
    template = sleeper["spec"]["podTemplate"]
    template["metadata"] = {"annotations": {names.EXPOSE: str(port)}}
    serving = ["/.coordinator-runtime/bin/python", "-m", "http.server", str(port)]
    template["spec"]["containers"][0]["command"] = serving
    await k.cluster.apply([sleeper], "agents")
    asleep = await k.session("agents", "sleeper", phase="suspended")
    await k.kubectl("wait", "--for=delete", "pod/sleeper", "-nagents", "--timeout=60s")
    api = k.kubelet.named("cell-api")
    trust = ssl.create_default_context(cafile=api.folder / "volumes" / "files" / "api-ca.crt")
    token = tokens.issue(k.key, Bearer(cell="default", exp=int(time.time()) + 600))
    url = f"https://{api.address}:8420/v1/workspaces/{k.workspace}/sandboxes/{asleep['sandbox']}"
    async with httpx.AsyncClient(verify=trust, timeout=90, trust_env=False) as http:
        answer = await http.get(
            f"{url}/ports/{port}/",
            headers={"Authorization": f"Bearer {token}"},
            extensions={"sni_hostname": "cell-api.coordinator.svc"},
        )
    assert (answer.status_code, k.row(asleep).generation) == (200, asleep["generation"]), (
        answer.text
    )
    await k.kubectl("delete", "sandbox", "sleeper", "-nagents")


async def finish_and_expire(k):
    brief, timed = k.sandbox("brief"), k.sandbox("timed")
    brief["spec"]["podTemplate"]["spec"] |= {"restartPolicy": "Never"}
    brief["spec"]["podTemplate"]["spec"]["containers"][0]["command"] = ["true"]
    await k.cluster.apply([brief, timed], "agents")
    await k.session("agents", "brief", phase="stopped", reason="finished")
    await k.session("agents", "timed", phase="active")
    await k.change("agents", "timed", shutdownTime=datetime.now(UTC).strftime("%FT%TZ"))
    await k.session("agents", "timed", phase="stopped", reason="expired")


async def opt_one_sandbox_in_with_a_sidecar(k):
    await k.add_namespace("mixed", None)
    await k.set_policy("mixed", binaries=False)
    async with k.controller_killed():
        await k.cluster.apply([k.sandbox("plain")], "mixed")
        assert names.SANDBOX not in (await k.agent("plain")).pod["metadata"]["labels"]
        labelled = k.sandbox("side", {names.RUNTIME: "sidecar"})
        assert (
            "failed calling webhook"
            in (await k.cluster.apply([labelled], "mixed", check=False)).stderr
        )
    await k.cluster.apply([labelled], "mixed")
    await k.session("mixed", "side", phase="active", reason=None)
    assert [await k.curl("side", method) for method in ("GET", "POST")] == [200, 403]
    await k.kubectl("label", "sandbox", "plain", "-nmixed", f"{names.RUNTIME}=run")
    await k.session("mixed", "plain", reason="ungoverned")

    opening = {"podSelector": {}, "policyTypes": ["Egress"], "egress": [{}]}
    await k.kubelet.call(
        "POST", NetworkPolicy.path("mixed"), {"metadata": {"name": "open"}, "spec": opening}
    )
    await k.session("mixed", "side", phase="suspended")
    await k.change("mixed", "side", operatingMode="Running")
    refused = await k.session("mixed", "side", reason="pod_refused")
    assert "NetworkPolicy open allows egress" in refused["message"]
    assert await k.read(Pod.path("mixed", "side")) is None


async def nobody_else_sets_a_pods_labels(k):
    for part in ("", "/status"):
        for changed in ({names.ROLE: "worker"}, {names.SANDBOX: None}, {names.WORKSPACE: "other"}):
            with pytest.raises(ApiError, match="cannot be changed"):
                await k.kubelet.call(
                    "PATCH", Pod.path("agents", "box") + part, {"metadata": {"labels": changed}}
                )
    await k.kubectl("label", "pod", "box", "-nagents", "another=label")
    ids = (
        {names.WORKSPACE: k.workspace},
        {names.WORKSPACE: k.workspace, names.SANDBOX: k.first["sandbox"]},
    )
    for labels in ids:
        with pytest.raises(ApiError, match="cannot be changed"):
            await k.kubelet.call(
                "PATCH", Pod.path("mixed", "plain"), {"metadata": {"labels": labels}}
            )
        forged = k.sandbox("forged")["spec"]["podTemplate"] | {
            "metadata": {"name": "forged", "labels": labels}
        }
        with pytest.raises(ApiError, match="not the pod of a governed Sandbox"):
            await k.kubelet.call("POST", Pod.path("mixed"), forged)


async def a_tenants_huge_or_deep_object_stops_nothing(k):
    policy = {"apiVersion": SandboxPolicy.API_VERSION, "kind": "SandboxPolicy"}
    starts = k.controller.log().count("listening on")
    for name, value in {"huge": f'"{"<" * 200_000}"', "deep": "[" * 9000 + "]" * 9000}.items():
        text = json.dumps(policy | {"metadata": {"name": name}, "spec": {"a": "VALUE"}})
        (file := k.folder / "policy.json").write_text(text.replace('"VALUE"', value))
        await k.kubectl("create", "--raw", SandboxPolicy.path("mixed"), "-f", file)

        async def is_invalid(name=name):
            found = await k.api.get(SandboxPolicy, "mixed", name)
            return [each.reason for each in found.status.conditions] == ["Invalid"]

        await until(is_invalid)
    assert k.controller.log().count("listening on") == starts


async def recreate_the_namespace(k):
    await k.kubectl("delete", "namespace", "agents")
    async with k.controller_killed():
        again = await k.add_namespace("agents")
        await k.set_policy("agents")
        await k.cluster.apply([k.sandbox("box", {TEAM: "a"})], "agents")
    k.second = await k.session("agents", "box", phase="active", reason=None, workspace=again)
    await until(lambda: k.workspace in k.state.ended_workspaces)
    assert (k.second["sandbox"] != k.first["sandbox"], await k.curl("box")) == (True, 200)
    assert k.upstream.seen[-1]["headers"]["authorization"] == "Bearer none"


async def delete_and_leave_no_orphan(k):
    gone = await k.add_namespace("gone")
    await until(lambda: gone in k.state.workspaces)
    await k.cluster.apply([k.sandbox("forced")], "agents")
    forced = await k.session("agents", "forced", phase="active")
    async with k.controller_killed():
        await k.kubectl("delete", "sandbox", "box", "forced", "-nagents", "--wait=false")
        await k.kubelet.call(
            "PATCH", Sandbox.path("agents", "forced"), {"metadata": {"finalizers": None}}
        )
        await k.kubectl("delete", "namespace", "gone")
        assert await k.read(Sandbox.path("agents", "box"))
    await k.kubectl(
        "wait", "--for=delete", "sandbox/box", "sandboxsession/box", "-nagents", "--timeout=60s"
    )
    await until(lambda: {k.row(each).phase for each in (k.second, forced)} == {"deleted"})
    await until(lambda: gone in k.state.ended_workspaces)


async def an_expired_watch_is_noticed(k):
    (informer := Informer(k.api, Sandbox))._version = 1
    with pytest.raises(ApiError) as expired:
        await informer._watch()
    assert expired.value.status == HTTPStatus.GONE


async def run_two_controllers(k):
    first = k.controller
    await k.kubectl("scale", "deployment/cell-controller", "-ncoordinator", "--replicas=2")
    await until(lambda: k.controller is not first)
    await k.controller_listens()
    await k.cluster.apply([k.sandbox("twice")], "agents")
    began = await k.session("agents", "twice", phase="active", epoch=1, policyRevision=1)
    await k.set_policy("agents", access="full")
    await k.session("agents", "twice", policyRevision=2)
    await k.change("agents", "twice", operatingMode="Suspended")
    await k.session("agents", "twice", phase="suspended")
    await k.change("agents", "twice", operatingMode="Running")
    await k.session("agents", "twice", phase="active", generation=began["generation"])
    assert (await k.curl("twice", "POST"), k.row(began).revision.policy_revision) == (200, 2)


async def its_rights_are_narrow(k):
    account = "--as=system:serviceaccount:coordinator:cell-controller"
    for asked in (
        "get secrets",
        "create pods",
        "delete pods",
        "delete networkpolicies",
        "patch namespaces",
    ):
        answer = await k.kubectl("auth", "can-i", *asked.split(), "-A", account, check=False)
        assert answer.stdout.strip() == "no"
    as_operator = k.config.keys.model_copy(update={"operator": k.config.keys.authority})
    async with (
        Operator.connect(k.config.model_copy(update={"keys": as_operator})) as operator,
        Authority.connect(k.config) as authority,
    ):
        calls = operator.describe(), authority.delete_workspace("default"), authority.admit("box")
        refusals = await asyncio.gather(*calls, return_exceptions=True)
    assert {(type(each), each.reason) for each in refusals} == {(Refused, "out_of_scope")}


async def test_a_sandboxs_whole_life_with_the_controller_killed_between_steps(stack, tmp_path):  # noqa: F811
    async with Governed(tmp_path, stack).running(True, api={"sandboxPorts": True}) as k:
        for step in (
            *(apply_a_sandbox, edit_the_policy, suspend_and_resume_at_another_address),
            *(restart_the_container_and_then_replace_the_pod, upgrade_the_chart_with_a_secret),
            *(claim_from_a_warm_pool, sleep_when_idle_and_wake_for_a_request, finish_and_expire),
            *(opt_one_sandbox_in_with_a_sidecar, nobody_else_sets_a_pods_labels),
            *(a_tenants_huge_or_deep_object_stops_nothing, recreate_the_namespace),
            *(delete_and_leave_no_orphan, its_rights_are_narrow),
            *(an_expired_watch_is_noticed, run_two_controllers),
        ):
            await step(k)
            print("passed:", step.__name__)
            async with k.controller_killed():
                pass
