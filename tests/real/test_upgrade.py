"""Upgrade a cell of the released commit under load, roll it back, upgrade again, and finalize."""

import asyncio
import signal
from contextlib import closing

import httpx
import pytest

from benchmarks.released import install
from coordinator.chaos.checker.check import check_history
from coordinator.chaos.real.fault_runs import FaultRun
from coordinator.chaos.real.lab import Lab
from coordinator.chaos.real.scenarios import CLIENT, REPLICAS
from coordinator.chaos.real.servers import LabServers
from coordinator.config import CONFIG_VARIABLE, Config
from coordinator.dev.local.processes import free_port, python
from coordinator.ops.usage.reader import Wanted, stored
from coordinator.protocol import tokens
from coordinator.protocol.claims import Bearer
from coordinator.transport.ports import Topic
from tests.real.conftest import answers, coordinator, coordinator_json, until

WORKERS = ("worker-1", "worker-2")
TIMING = {"lease_ms": 10_000, "activation_ms": 20_000, "recovery_ms": 120_000}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Install the released commit, and return the variables under which Python runs it."""
    variables = {"PYTHONPATH": str(install(tmp_path_factory.mktemp("released")))}
    assert "0.1.0" in coordinator("--version", env=variables).stdout
    return variables


class MixedLab(Lab):
    """Every process starts as the released commit, until it is put in `upgraded`."""

    def __init__(self, servers, folder, released):
        super().__init__(servers, folder)
        self.released, self.upgraded, self.commands = released, set(), {}

    def start(self, party, command=None):
        command = self.commands[party] = command or self.commands[party]
        variables = {} if party in self.upgraded else self.released
        config = {CONFIG_VARIABLE: str(self.config(party))}
        return self._processes.start(party, command, **config, **variables).pid

    async def cli(self, *arguments, old=False, code=0):
        options = {"config": self.config(CLIENT), "env": self.released if old else {}}
        return await asyncio.to_thread(coordinator_json, *arguments, code=code, **options)

    async def _provision(self, timing, receipts):
        servers = "--kafka", self._servers.kafka.settings().bootstrap
        servers += "--redis", self._servers.redis.settings()["url"]
        more = [f"--set=timing.{name}={value}" for name, value in timing.items()]
        more += "--prefix", self._prefix, "--replication", "1"
        self.init = "init", "--dir", self._folder, *servers, *more
        coordinator_json(*self.init, env=self.released)


class UpgradeRun(FaultRun):
    def __init__(self, servers, folder, released):
        super().__init__(servers, folder, "kill-worker", seed=0)
        self.lab = self._lab = MixedLab(servers, folder, released)
        self.url, self.archive = f"http://127.0.0.1:{free_port()}", folder / "log.archive"

    async def _nemesis(self, clients, *_):
        lab, self.clients = self.lab, clients
        lab.start("api", python("coordinator", "api", "--listen", self.url[7:]))
        await self.gateway_works()
        status = await lab.cli("upgrade", "status")
        assert (status["level"], status["latest"]) == (1, 2)
        assert {(x["role"], x["release"]) for x in status["running"]} == {
            ("leader", "0.1.0"),
            ("worker", "0.1.0"),
        }

        await lab.cli("audit", "head", "--out", head := self.archive.with_name("head.json"))
        await lab.cli(*lab.init)
        await self.replace(["api", REPLICAS[0], *WORKERS], upgraded=True)
        refusal = await lab.cli("upgrade", "finalize", "--yes", "--wait", "0", code=1)
        assert "nothing was changed" in refusal["message"]
        await lab.cli("audit", "archive", "--out", self.archive, old=True)
        await self._read_log(clients)
        await lab.cli("audit", "trim", "--archive", self.archive, "--yes")
        assert (await clients.connection.bus.bounds(Topic.LOG, 0))[0] > 0

        await self.replace([*WORKERS, "api", REPLICAS[0]], upgraded=False)
        assert (await self.verify(old=True))["ok"]

        await self.replace([WORKERS[0], *REPLICAS, WORKERS[1], "api"], upgraded=True)
        self.sessions = await self.bystanders()
        assert (await lab.cli("upgrade", "finalize", code=1))["error"] == "not_confirmed"
        assert (await lab.cli("upgrade", "finalize", "--yes"))["level"] == 2
        await self.gateway_works()
        assert "upgrade this reader" in (await self.verify(old=True, code=1))["problem"]
        assert (await self.verify("--head", head))["ok"]
        lab.upgraded.add("usage")
        lab.start("usage", python("coordinator", "usage", "serve", "--archive", str(self.archive)))

        async def counted():
            return any(
                row.wakes for row in (await stored(clients.connection, Wanted(0, 2**50))).hours
            )

        await until(counted)
        assert (await lab.cli("audit", "diff", "--archive", self.archive))["ok"]

    async def verify(self, *more, **options):
        source = "--archive", self.archive, "--live"
        return await self.lab.cli("audit", "verify", *source, *more, **options)

    async def replace(self, parties, upgraded):
        lab = self.lab
        for party in parties:
            sessions, process = await self.bystanders(), lab._processes[party]
            (lab.upgraded.add if upgraded else lab.upgraded.discard)(party)
            if party in REPLICAS:
                await self.replace_replica(party, f"{party}:{process.pid}")
                continue
            process.send(signal.SIGTERM)
            await until(lambda: not process.find())  # noqa: B023 - it is awaited at once
            (lab._processes.logs / f"{party}.ready").unlink(missing_ok=True)
            lab.start(party)
            await lab._until_ready(party)
            await self.gateway_works()
            assert await self.bystanders() == sessions, f"a session was lost to {party}'s restart"

    async def replace_replica(self, party, name):
        async def find(name, state):
            found = await self.clients.operator.replicas()
            return next(
                (each.id for each in found if (each.name, each.state) == (name, state)), None
            )

        await self.clients.operator.drain(await until(lambda: find(name, "live")))
        drained = await until(lambda: find(name, "drained"))
        self.lab._processes.kill(party)
        self._workload.dead.add(name)
        await self.clients.operate("attest_death", drained)
        successor = f"{party}:{self.lab.start(party)}"
        await until(lambda: find(successor, "live"))

    async def bystanders(self):
        """Return when each untouched sandbox's session began to pass `check()`, once all do."""
        history, wanted = self.clients.history, self._workload.bystanders

        def look():
            self._read_spans(history)
            found = {
                s.sandbox: s.since for s in history.spans if s.sandbox in wanted and not s.closed
            }
            return len(found) == len(wanted) and found

        return await until(look)

    async def gateway_works(self):
        await until(lambda: answers(f"{self.url}/readyz", 200))
        expires = self.clients.clock.wall_ms() // 1000 + 600
        key = self.lab_config().key("authority")
        headers = {
            "Authorization": f"Bearer {tokens.issue(key, Bearer(cell='default', exp=expires))}"
        }
        async with httpx.AsyncClient(headers=headers, timeout=60) as http:
            answer = await http.post(f"{self.url}/v1/workspaces/default/sandboxes/none/suspend")
        assert answer.json()["error"] == "unknown_sandbox"

    def lab_config(self):
        return Config.load(self.lab.config(CLIENT))


@pytest.mark.long
@pytest.mark.timeout(480)
async def test_the_released_commit_is_upgraded_rolled_back_and_finalized_under_load(
    released, tmp_path
):
    with closing(LabServers(tmp_path / "servers", brokers=1, sentinel=False)) as servers:
        await servers.start()
        run = UpgradeRun(servers, tmp_path / "cell", released)
        history = await run.run(0, TIMING, print)
    # The run has gone on for a whole lease since the level was raised.
    assert await run.bystanders() == run.sessions
    result = check_history(history)
    assert (result.violations, result.counts["level_raised"]) == ([], 1)
    assert result.lacking == ["it lacks a fault that took effect"]
