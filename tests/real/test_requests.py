"""The proxy's decisions, from real supervisors through Kafka to every reader."""

import csv
import json

import httpx

from coordinator.dev.demo.proxy.deployment import SANDBOX
from coordinator.dev.local.processes import python, terminate
from coordinator.replay.log_reader import records
from coordinator.transport.kafka.bus import admin
from coordinator.transport.kafka.topics import topic_name
from coordinator.transport.ports import Topic
from tests.real.conftest import until
from tests.real.proxied import one_sandbox
from tests.real.test_audit import limit_on_size

BOX = SANDBOX, "--workspace", "acme"


async def listed_with(proxy, **fields):
    async def look():
        rows = await proxy.cell.cli("sandbox", "requests", *BOX)
        return any(fields.items() <= row.items() for row in rows) and rows

    return await until(look)


async def test_a_denial_is_listed_exported_and_allowed_by_its_suggestion(proxied):
    async with proxied() as proxy:
        cell, url = proxy.cell, proxy.upstream.url
        stream = "audit", "stream", "--requests", "--config", str(cell.path)
        cell.spawn("siem", python("coordinator", *stream))
        agent = await one_sandbox(proxy, proxy.policy("GET /items"))
        for method, path, status in (
            ("GET", "items?secret=1", 200),
            ("PUT", "=a", 403),
            ("DELETE", "b", 403),
        ):
            assert (await agent.call(method, f"{url}/{path}"))[0] == status
        rows = await listed_with(proxy, method="DELETE")
        assert [
            (r["action"], r["path"]) for r in rows if r["method"] and r["action"] != "ended"
        ] == [
            ("allowed", "/items"),
            ("denied", "/=a"),
            ("denied", "/b"),
        ]
        assert "secret" not in json.dumps(rows)
        put, _ = denied = await cell.cli(
            "sandbox", "requests", *BOX, "--denied", "--since", "1h ago"
        )
        assert await cell.cli("sandbox", "requests", *BOX, "--since", "now") == []
        assert await cell.cli("sandbox", "requests", *BOX, "--limit", "1") == rows[-1:]
        other = await cell.cli("sandbox", "requests", SANDBOX, "--workspace", "globex", code=1)
        assert other["error"] == "unknown_sandbox"

        out = cell.directory / "denied.csv"
        await cell.cli("audit", "export", "--requests", "--sandbox", "typo", "--out", out, code=1)
        await cell.cli("audit", "export", "--requests", "--denied", "--out", out)
        assert [r["id"] for r in csv.DictReader(out.read_text().splitlines())] == [
            r["id"] for r in denied
        ]
        await cell.cli(
            "audit",
            "export",
            "--requests",
            "--format",
            "ocsf",
            "--out",
            out := out.with_suffix(".jsonl"),
        )
        exported = list(map(json.loads, out.read_text().splitlines()))
        await until(lambda: proxy.decisions() == exported)

        async def streamed():
            _, end = await cell.connection.bus.bounds(Topic.OCSF, 0)
            found = [
                json.loads(r.value) async for r in records(cell.connection, Topic.OCSF, 0, end)
            ]
            return all(event in found for event in exported)

        await until(streamed)

        api = await cell.start_api()
        async with httpx.AsyncClient(headers={"Authorization": f"Bearer {cell.token()}"}) as http:

            async def get(**query):
                query = {"workspace": "acme", "sandbox": SANDBOX} | query
                return await http.get(f"{api}/v1/requests", params=query, timeout=60)

            page = (await get(denied=True)).json()
            assert [row["id"] for row in page["events"]] == [row["id"] for row in reversed(denied)]
            assert (await get(workspace="not-its-own")).status_code == 403

        new = cell.directory / "new.yaml"
        suggested = await cell.cli("policy", "suggest", *BOX, put["short_id"], "--out", new)
        assert [x.strip("+ ") for x in suggested["diff"].splitlines() if "method" in x] == [
            "method: PUT"
        ]
        await cell.cli("sandbox", "revise", *BOX, "--policy", new, "--wait")
        assert [
            (await agent.call(m, f"{url}/{p}"))[0] for m, p in (("PUT", "=a"), ("DELETE", "b"))
        ] == [200, 403]
        again = await cell.cli("policy", "suggest", *BOX, put["short_id"], code=1)
        assert "already allow" in again["left_out"][0]["reason"]


async def test_a_broker_that_refuses_records_stops_no_lease_and_hides_no_loss(proxied):
    async with proxied() as proxy:
        url, kafka = proxy.upstream.url, proxy.cell.config.kafka
        agent = await one_sandbox(proxy, proxy.policy("GET /**"))

        async def limit_size(size):
            async with admin(kafka) as client:
                await client.alter_configs([limit_on_size(topic_name(kafka, Topic.REQUESTS), size)])

        async def refuse_records(name):
            warned = proxy.log("alpha").count("waiting to be sent")
            await limit_size(1)
            while proxy.log("alpha").count("waiting to be sent") == warned:
                assert (await agent.call("GET", f"{url}/before"))[0] == 200
            assert (await agent.call("GET", f"{url}/{name}"))[0] == 200

        await refuse_records("delayed")
        await proxy.authority.revise(SANDBOX, workspace="acme", policy=proxy.policy("* /**"))
        assert (await proxy.serving("acme")).epoch == 1
        await limit_size(10**6)
        rows = await listed_with(proxy, path="/delayed")
        assert len({row["id"] for row in rows}) == len(rows)
        assert "missing" not in {row["action"] for row in rows}

        await refuse_records("lost")
        terminate([proxy.processes["alpha"]], 0)
        await until(lambda: not proxy.processes["alpha"].find())
        await limit_size(10**6)
        proxy.start_supervisor("beta")
        await proxy.cell.operator.attest_death(rows[0]["replica"])
        rows = await listed_with(proxy, action="missing", epoch=1)
        assert "/lost" not in {row["path"] for row in rows}
