"""The part of the controller's checks that CI runs.

It has the real API server and agent-sandbox's own CRDs. It makes the pod itself, because building
agent-sandbox's controller takes five minutes.
"""

import pytest

from coordinator.controller import names
from coordinator.controller.api_server import ApiError
from coordinator.controller.objects import Pod, Sandbox
from tests.deploy.governed import Governed
from tests.real.conftest import session_stack, stack, until  # noqa: F401

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(600)]


async def test_helm_install_and_kubectl_apply_govern_an_agent(stack, tmp_path):  # noqa: F811
    async with Governed(tmp_path, stack).running(False, api={"enabled": False}) as k:
        workspace = await k.add_namespace("agents")
        await k.set_policy("agents")
        made = await k.kubelet.call("POST", Sandbox.path("agents"), k.sandbox("box"))
        owner = {key: made[key] for key in ("apiVersion", "kind")}
        owner |= {"name": "box", "uid": made["metadata"]["uid"], "controller": True}
        pod = made["spec"]["podTemplate"] | {
            "metadata": {"name": "box", "ownerReferences": [owner]}
        }

        await k.kubelet.call("POST", Pod.path("agents"), pod)
        first = await k.session("agents", "box", phase="active", workspace=workspace)
        assert [await k.curl("box", method) for method in ("GET", "POST")] == [200, 403]
        await k.set_policy("agents", access="full")
        await k.session("agents", "box", policyRevision=2)
        assert await k.curl("box", "POST") == 200

        await k.change("agents", "box", operatingMode="Suspended")
        async with k.controller_killed():
            await k.kubectl("delete", "pod", "box", "-nagents")
            with pytest.raises(ApiError, match="failed calling webhook"):
                await k.kubelet.call("POST", Pod.path("agents"), pod)
        await k.session("agents", "box", phase="suspended")
        before = k.row(first)
        await k.change("agents", "box", operatingMode="Running")
        await k.kubelet.call("POST", Pod.path("agents"), pod)
        await k.session("agents", "box", phase="active", generation=first["generation"])
        assert await k.curl("box") == 200
        assert k.row(first).runtime_key != before.runtime_key
        assert k.row(first).runtime_address != before.runtime_address

        async with k.controller_killed():
            await k.kubectl("delete", "sandbox", "box", "-nagents", "--wait=false")
            held = await k.read(Sandbox.path("agents", "box"))
            assert held["metadata"]["finalizers"] == [names.FINALIZER]
        await k.kubectl("wait", "--for=delete", "sandbox/box", "-nagents", "--timeout=60s")
        await until(lambda: k.row(first).phase == "deleted")
