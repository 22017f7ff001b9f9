"""Two controllers on a real cell, each cancelled at random, with watches and a log that lag."""

import asyncio
import json
import os
from collections import Counter
from contextlib import asynccontextmanager, nullcontext, suppress
from random import Random

import pytest

from coordinator import Refused, SigningKey
from coordinator.controller import enrolment, names
from coordinator.controller.cell import Cell
from coordinator.controller.cluster import Cluster
from coordinator.controller.controller import Controller
from coordinator.controller.webhook import Webhook
from coordinator.controller.work_queue import Waiting
from coordinator.replay.follower import Follower
from coordinator.tasks import background
from tests.controller.fake_api import FakeApi, Objects
from tests.real.conftest import until

SEEDS = range(int(os.environ.get("CONTROLLER_SEEDS", "1")))
SANDBOXES, STEPS, SPACE = 12, 12, "agents"
LATER = "2999-01-01T00:00:00Z"


class World:
    """Plays the users, and agent-sandbox's controller."""

    def __init__(self, cell, random):
        self.cell, self.random, self.objects, self.keys = cell, random, Objects(), {}
        namespace = {"metadata": {"name": SPACE, "labels": {names.RUNTIME: "run"}}}
        self.workspace = self.objects.put("namespaces", namespace)["metadata"]["uid"]
        self.last_asked, self.may_have_woken, self.may_have_slept = {}, set(), set()
        for name in "ab":
            self.set_policy(name)

    def all(self, plural):
        return [each for place, each in self.objects.stored.items() if place[0] == plural]

    def set_policy(self, name):
        spec = {"version": 1, "network_policies": {str(self.objects.version): {}}}
        self.objects.put(
            "sandboxpolicies", {"metadata": {"name": name, "namespace": SPACE}, "spec": spec}
        )

    async def runtime_key(self, api, own, pod, address):
        await asyncio.sleep(self.random.uniform(0, 0.05))
        if pod.metadata.uid not in (each["metadata"]["uid"] for each in self.all("pods")):
            raise Waiting("token_refused", "its pod has gone")
        return self.keys[pod.metadata.uid]

    async def keep_pods(self):
        while await asyncio.sleep(0.05, True):
            for pod in self.all("pods"):
                own = pod["metadata"]
                owner = self.objects.get("sandboxes", SPACE, own["name"])
                is_wanted = owner and owner["metadata"]["uid"] == own["labels"][names.SANDBOX]
                if "deletionTimestamp" in own:
                    self.objects.remove("pods", pod)
                elif not is_wanted or owner["spec"]["operatingMode"] == "Suspended":
                    self.objects.patch("pods", pod, {"metadata": {"deletionTimestamp": LATER}})
            for sandbox in self.all("sandboxes"):
                own = sandbox["metadata"]
                if sandbox["spec"]["operatingMode"] == "Running" and not self.objects.get(
                    "pods", SPACE, own["name"]
                ):
                    self._add_pod(own)

    def _add_pod(self, own):
        owner = {"apiVersion": "agents.x-k8s.io/v1beta1", "kind": "Sandbox", "uid": own["uid"]}
        metadata = {
            "name": own["name"],
            "namespace": SPACE,
            "ownerReferences": [owner | {"controller": True}],
        }
        metadata["labels"] = {names.SANDBOX: own["uid"], names.WORKSPACE: self.workspace}
        pod = self.objects.put("pods", {"metadata": metadata, "status": {"podIP": "127.0.0.1"}})
        self.keys[pod["metadata"]["uid"]] = SigningKey.generate().public

    async def use(self, name):
        for _ in range(STEPS):
            await self._act(name, self.objects.get("sandboxes", SPACE, name))
            await asyncio.sleep(self.random.choice([0, 0.05, 0.3, 1]))

    async def _act(self, name, sandbox):
        objects, random = self.objects, self.random
        if sandbox is None:
            metadata = {"name": name, "namespace": SPACE, "labels": {names.POLICY: "a"}}
            objects.put("sandboxes", {"metadata": metadata, "spec": {"operatingMode": "Running"}})
            return
        uid, pod = sandbox["metadata"]["uid"], objects.get("pods", SPACE, name)
        actions = ["Running", "Suspended"] * 3 + [
            "evict",
            "relabel",
            "edit",
            "wake",
            "sleep",
            "delete",
        ]
        match random.choice(actions):
            case "Running" | "Suspended" as mode:
                objects.patch("sandboxes", sandbox, {"spec": {"operatingMode": mode}})
                self.last_asked[uid] = mode
            case "evict" if pod:
                objects.remove("pods", pod)
            case "relabel":
                labels = {names.POLICY: random.choice("ab"), "team": random.choice(["x", None])}
                objects.patch("sandboxes", sandbox, {"metadata": {"labels": labels}})
            case "edit":
                self.set_policy(random.choice("ab"))
            case "wake" | "sleep" as action:
                (self.may_have_woken if action == "wake" else self.may_have_slept).add(uid)
                call = (
                    self.cell.authority.resume if action == "wake" else self.cell.authority.suspend
                )
                with suppress(Refused):
                    await call(uid, workspace=self.workspace)
            case "delete" if random.random() < 0.5:
                objects.remove("sandboxes", sandbox)
            case "delete":
                objects.patch("sandboxes", sandbox, {"metadata": {"deletionTimestamp": LATER}})

    def disagreements(self, state):
        rows = {key.id: row for key, row in state.sandboxes.items() if row.goal != "deleted"}
        for sandbox in self.all("sandboxes"):
            own, mode = sandbox["metadata"], sandbox["spec"]["operatingMode"]
            row, pod = rows.pop(own["uid"], None), self.objects.get("pods", SPACE, own["name"])
            shown = self.objects.get("sandboxsessions", SPACE, own["name"]) or {"status": {}}
            policy = self.objects.get("sandboxpolicies", SPACE, own["labels"][names.POLICY])
            excused = self.may_have_woken if mode == "Running" else self.may_have_slept
            agrees = mode == self.last_asked.get(own["uid"], "Running") or own["uid"] in excused
            agrees &= "deletionTimestamp" not in own
            agrees &= shown["status"].get("phase") == (row.phase if row else "waiting")
            if mode == "Running":
                key = pod and self.keys[pod["metadata"]["uid"]].raw
                agrees = agrees and row and (row.phase, row.runtime_key) == ("active", key)
            elif row:
                agrees &= row.phase in ("suspended", "stopped")
            if row:
                agrees = agrees and json.loads(state.policy_of(row)) == policy["spec"]
                agrees = agrees and dict(row.labels) == own["labels"]
            if not agrees:
                yield sandbox, pod, row, shown["status"]
        yield from rows.values()


class Changed:
    def __init__(self, original, **attributes):
        vars(self).update(attributes, original=original)

    def __getattr__(self, name):
        return getattr(self.original, name)


def with_a_late_log(connection, api):
    @asynccontextmanager
    async def reader(*given):
        async def read(seconds):
            records = await prompt.read(seconds)
            if api.is_faulty and api.random.random() < 0.2:
                await asyncio.sleep(api.random.uniform(0, 1))
            return records

        async with connection.bus.reader(*given) as prompt:
            yield Changed(prompt, read=read)

    return Changed(connection, bus=Changed(connection.bus, reader=reader))


@pytest.mark.parametrize("seed", SEEDS)
async def test_the_cell_and_the_cluster_come_to_agree(deploy, monkeypatch, caplog, seed):
    async with deploy() as cell:
        await converge(cell, Random(seed), monkeypatch)
    assert [each.message for each in caplog.records if each.levelname == "ERROR"] == []


async def converge(cell, random, monkeypatch):
    await cell.declare(
        authorities={"default": {"templates": {"default": {"pool": "default"}}}},
    )
    await cell.operator.delete_workspace("default")
    await cell.add_replica("a")
    world, follower = World(cell, random), Follower(cell.connection)
    apis = [FakeApi(world.objects, random) for _ in range(2)]
    monkeypatch.setattr(enrolment, "runtime_key", world.runtime_key)
    monkeypatch.setattr(Webhook, "listening", lambda *_: nullcontext())

    async def run_and_be_killed(api):
        while True:
            own = Cell(
                with_a_late_log(cell.connection, api),
                cell.authority,
                cell.config.key("authority"),
                60,
            )
            with suppress(TimeoutError):
                async with asyncio.timeout(random.uniform(0.2, 3) if api.is_faulty else None):
                    await Controller(Cluster(api), own, None, ["here"]).run(None, None, {})

    async with background(world.keep_pods(), follower.run(), *map(run_and_be_killed, apis)):
        await asyncio.gather(*(world.use(f"box-{number}") for number in range(SANDBOXES)))
        for api in apis:
            api.is_faulty = False
        with suppress(AssertionError):
            await until(lambda: not [*world.disagreements(follower.chain.state)])
        assert [*world.disagreements(follower.chain.state)] == []
    goals = Counter(row.goal for row in follower.chain.state.sandboxes.values())
    assert goals["pending"], "the run admitted nothing"
