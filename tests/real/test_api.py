import asyncio
import json
import re
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import quote

import httpx
import jwt
import pytest

from coordinator import Fence, SigningKey
from coordinator.dev.local.processes import python, terminate
from coordinator.replay import snapshots
from coordinator.replay.log_reader import records
from coordinator.transport.ports import Message, Topic
from tests.real.conftest import answers, coordinator_json, until
from tests.sdk.test_fence import KEY, Attaching

BOXES = "/v1/workspaces/default/sandboxes"
FOR_OPERATORS = "/v1/(overview|health|history|sandboxes|replicas|pools|workspaces)"
OPEN = {"/healthz", "/readyz", "/.well-known/jwks.json"}


@pytest.fixture
def api(deploy):
    @asynccontextmanager
    async def serving(**options):
        async with deploy(**options) as cell:
            cell.url = await cell.start_api()

            def client(key="authority"):
                headers = {"Authorization": f"Bearer {cell.token(key)}"}
                made = httpx.AsyncClient(base_url=cell.url, headers=headers, timeout=60)
                cell.exits.push_async_callback(made.aclose)
                return made

            cell.client = client
            yield cell, client()
            assert "Traceback" not in cell.api.output()

    return serving


async def test_a_gateway_drives_a_sandbox_and_verifies_its_owner(api):
    async with api(receipts=True) as (cell, http):
        odd, handler = "a/b?c#é%2F", Attaching()
        handler.fence = Fence(KEY, root=cell.config.roots, sandbox=odd)
        await cell.add_replica("a", handler)
        box = f"{BOXES}/{quote(odd, safe='')}"
        body = {"id": odd, "generation": "1", "runtime_key": str(KEY.public), "policy": "é"}
        admitted = await http.post(BOXES, json={**body, "auth_epoch": str(2**64 - 1)})
        assert (admitted.status_code, admitted.json()["owner"]) == (200, "a")
        await cell.active(odd)
        [session] = handler.sessions
        assert (session.terms.policy.decode(), session.terms.revision.auth_epoch) == (
            "é",
            2**64 - 1,
        )

        keys = jwt.PyJWKSet.from_dict((await http.get("/.well-known/jwks.json")).json())
        key = keys[jwt.get_unverified_header(session.grant)["kid"]]
        assert jwt.decode(session.grant, key, audience="coordinator:runtime")["sandbox"] == odd
        asked = {"epoch": 1, "challenge": "c", "proof": session.prove("c")}
        assert (await http.post(f"{box}/verify", json=asked)).json()["owner"]

        once = {"Idempotency-Key": "k"}
        first, again = [await http.post(f"{box}/revise", json={}, headers=once) for _ in "12"]
        assert (first.json(), first.json()["policy_revision"]) == (again.json(), 2)
        reused = await http.post(f"{box}/suspend", headers=once)
        assert (reused.status_code, reused.json()["error"]) == (409, "command_id_reused")

        for step, reason in (("suspend", "suspended"), ("resume", None)):
            assert (await http.post(f"{box}/{step}")).status_code == 200
            assert reason in (None, (await http.get(box)).json()["reason"])
        assert not (await http.post(f"{box}/verify", json=asked)).json()["owner"]
        await http.post(f"{box}/revoke", json={"generation": "1"})
        assert (await http.post(f"{box}/resume")).json()["error"] == "generation_retired"
        assert (await http.delete(box)).json()["reason"] == "deleted"
        assert (await http.get(f"{BOXES}/absent")).status_code == 404


async def test_every_other_route_needs_a_token_and_sees_only_its_own_workspaces(api):
    async with api() as (cell, http):
        rival, shy = SigningKey.generate(), SigningKey.generate()
        await cell.declare(
            authorities={
                "rival": {"http": True, "keys": [str(rival.public)]},
                "shy": {"keys": [str(shy.public)]},
            },
            pools={"theirs": {}},
            workspaces={"theirs": {"authority": "rival", "namespace_uid": "n", "pool": "theirs"}},
        )
        await http.post(BOXES, json={"id": "secret", "generation": "1"})
        theirs, paths = cell.client(rival), (await http.get("/openapi.json")).json()["paths"]
        routes = [(method, path) for path in paths.keys() - OPEN for method in paths[path]]
        bad_tokens = [
            "",
            "junk",
            cell.token(life_s=-1),
            cell.token(life_s=10**6),
            cell.token("cell"),
        ]
        for method, path in [*routes, ("get", "/"), ("get", "/openapi.json"), ("get", "/absent")]:
            path = path.format(workspace="default", sandbox="secret")
            for token in bad_tokens:
                headers = {"Authorization": f"Bearer {token}".strip()}
                assert (await http.request(method, path, headers=headers)).status_code == 401
            if "default" in path or path == "/" or re.fullmatch(FOR_OPERATORS, path):
                assert (await theirs.request(method, path, json={})).status_code == 403
        assert (await theirs.get("/v1/search", params={"q": "s"})).json() == []
        assert "secret" not in (await theirs.get("/v1/events")).text
        assert (await theirs.get("/v1/events", params={"workspace": "default"})).status_code == 403
        assert (await cell.client(shy).get("/v1/events")).status_code == 403

        operator = cell.client("operator")
        assert (await operator.get(f"{BOXES}/secret")).status_code == 200
        assert (await operator.delete(f"{BOXES}/secret")).status_code == 403
        basic = ("", cell.token())
        assert (await http.get(f"{BOXES}/secret", auth=basic)).status_code == 200
        assert (await http.delete(f"{BOXES}/secret", auth=basic)).status_code == 401
        await cell.operator.revoke_key(rival.public.id)
        assert (await theirs.get("/v1/events")).status_code == 401
        assert all(answers(cell.url + path, 200) for path in OPEN)


async def test_a_history_is_whole_after_a_start_from_a_snapshot(api):
    async with api(settings={"worker": {"snapshot_events": 5}}) as (cell, http):
        names, bus = {"workspace": "default", "sandbox": "box"}, cell.connection.bus
        first = {"id": "box", "generation": "1", "actor": "ci", "reason": "a test"}
        await http.post(BOXES, json=first)
        await cell.authority.admit("box-2")
        _, end = await bus.bounds(Topic.LOG, 0)
        async with bus.writer() as writer:  # no reader accepts these
            copies = [each.value async for each in records(cell.connection, Topic.LOG, 0, end)]
            *_, end = await writer.send(
                [Message(Topic.LOG, 0, each) for each in (*copies, b"junk")]
            )
        await asyncio.gather(*(cell.authority.revise("box") for _ in range(20)))

        async def has_a_snapshot():
            await cell.authority.revise("box-2")
            return (
                await snapshots.newest(cell.connection, cell.connection.snapshot_keys)
            ).offset > end

        await until(has_a_snapshot)
        cell.url = await cell.start_api()
        operator, found, more = cell.client("operator"), [], {}
        assert "sandbox_admitted" not in (await operator.get("/v1/events")).text
        while more != {"before": None}:
            page = (await operator.get("/v1/history", params=names | more | {"limit": 7})).json()
            found, more = found + page["events"], {"before": page["next"]}
        logged = await cell.cli("audit", "history", "box")
        assert [each["kind"] for each in found[::-1]] == [each["kind"] for each in logged]
        asked = [found[-1][field] for field in ("asked_by", "actor", "actor_reason")]
        assert (asked, page["end"]) == (["authority default", "ci", "a test"], "start")
        await bus.trim(Topic.LOG, 0, end)
        assert (await operator.get("/v1/history", params=names)).json()["end"] == "trimmed"


async def test_paging_limits_and_quotas(api):
    async with api() as (cell, http):
        names = [f"s{number:03}" for number in range(250)]
        await asyncio.gather(*map(cell.authority.admit, names))
        found, after = [], ""
        while after is not None:
            page = (await http.get(BOXES, params={"after": after})).json()
            found, after = found + [status["id"] for status in page["sandboxes"]], page["next"]
        assert found == names
        assert (await http.get(BOXES, params={"phase": "active"})).json()["sandboxes"] == []

        json_type = {"Content-Type": "application/json"}
        for content, status in (
            (b" " * 2_000_000, 413),
            (b"[" * 200_000, 400),
            (json.dumps({"id": "a", "pins": {f"{n:x}": 0 for n in range(80_000)}}), 422),
            (b'{"id": "\\ud800", "generation": "1"}', 422),
            (b'{"id": "a", "generation": "1", "pool": "mine"}', 422),
            (json.dumps({"id": "a", "generation": "1", "policy": "é" * 150_000}), 422),
        ):
            assert (
                await http.post(BOXES, content=content, headers=json_type)
            ).status_code == status
        assert (await http.get(f"{BOXES}/%ff")).status_code == 422

        await cell.declare(workspaces={"default": {"quota": {"commands_per_second": 1}}})
        burst = await asyncio.gather(*(http.post(f"{BOXES}/{name}/suspend") for name in names[:30]))
        assert {200, 429} <= {response.status_code for response in burst}


async def test_the_event_stream_resumes_on_another_server_and_ends_with_its_key(api):
    async with api() as (cell, http):
        cursor = (await http.get(BOXES)).json()["cursor"]
        await cell.authority.admit("first")

        async def next_admission(lines):
            async for line in lines:
                if line.startswith("data: ") and "sandbox_admitted" in line:
                    return json.loads(line.removeprefix("data: "))
            return None

        async with http.stream("GET", "/v1/events/stream", params={"after": cursor}) as stream:
            lines = stream.aiter_lines()
            assert (await next_admission(lines))["sandbox"] == "first"
            await cell.authority.admit("second")
            last = await next_admission(lines)
            await asyncio.to_thread(terminate, [cell.api], 30)
        await cell.authority.admit("third")
        url, resume = await cell.start_api(), {"Last-Event-ID": last["id"]}
        async with http.stream("GET", f"{url}/v1/events/stream", headers=resume) as stream:
            lines = stream.aiter_lines()
            assert (await next_admission(lines))["sandbox"] == "third"
            assert (await http.get(f"{url}/v1/events", params={"after": "1"})).status_code == 410
            await cell.operator.revoke_authority("default")
            assert await next_admission(lines) is None


async def test_with_no_worker_reads_work_and_a_commands_outcome_is_unknown(deploy):
    async with deploy(workers=0) as cell:
        url = await cell.start_api("--timeout", "2")
        token = coordinator_json("token", "--life", "600", config=cell.path)
        assert token["expires"] <= time.time() + 600
        async with httpx.AsyncClient(headers={"Authorization": f"Bearer {token['token']}"}) as http:
            assert (await http.get(url + BOXES)).json()["sandboxes"] == []
            unknown = await http.post(url + BOXES, json={"id": "box", "generation": "1"})
            assert (unknown.status_code, "command_id" in unknown.json()) == (504, True)
            await cell.add_worker()

            async def applied():
                return (await http.get(f"{url}{BOXES}/box")).status_code == 200

            await until(applied)


@pytest.mark.long
async def test_schemathesis_finds_nothing(api, tmp_path):
    async with api() as (cell, http):
        cell.spawn("usage", python("coordinator", "usage", "serve", "--config", str(cell.path)))
        await cell.start_replica("a")

        async def is_counted():
            return (await http.get("/v1/usage?workspace=default")).is_success

        await until(is_counted)
        (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.workspace" = "default"\n')
        checks = [
            "not_a_server_error",
            "status_code_conformance",
            "content_type_conformance",
            "response_schema_conformance",
            "negative_data_rejection",
            "unsupported_method",
            "ignored_auth",
        ]
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{cell.url}/openapi.json",
        ]
        command += [
            "--header",
            f"Authorization: Bearer {cell.token()}",
            "--checks",
            ",".join(checks),
        ]
        command += ["--exclude-path", "/v1/events/stream", "--phases", "coverage,fuzzing"]
        command += ["--max-examples", "12", "--seed", "1", "--suppress-health-check", "all"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-6000:]
        assert await cell.authority.sandboxes(), "it never got past authentication and validation"
