"""Every kind of secured connection, with each process under exactly the ACLs that are printed."""

import asyncio
import json
import signal
import ssl
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from itertools import product

import httpx
import pytest
import pytest_asyncio
import requests
from redis.exceptions import NoPermissionError

from coordinator import Authority, Config, InvalidInput, Replica, SigningKey, Unavailable, Verifier
from coordinator.config import KafkaSettings, KeyFiles, RedisSettings, read_toml
from coordinator.dev.local.processes import HOST, free_port, python
from coordinator.files import write_durably
from coordinator.tasks import background
from coordinator.telemetry.export import _exporter_options
from coordinator.transport.connection import connect, server_addresses
from coordinator.transport.kafka.bus import KafkaBus, admin
from coordinator.transport.ports import Message, Topic, Write
from coordinator.transport.redis.reader import RedisProjectionReader
from coordinator.transport.redis.writer import RedisProjection
from tests.contract.test_golden import V1
from tests.real.conftest import coordinator_json, until
from tests.real.secured import LOGINS, Secured
from tests.sdk.conftest import Recorder

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def secured(tmp_path_factory):
    servers = Secured(tmp_path_factory.mktemp("secured"))
    try:
        await servers.start()
        await servers.ask("redis", "CONFIG", "SET", "acl-pubsub-default", "allchannels")
        template = read_toml(V1 / "coordinator.toml") | {"cell": "default", "cells": {"default": 0}}
        asking = partial(coordinator_json, "acl", config=servers.config("worker", template))
        api, replica = ("authority", "auditor", "--user", "api"), ("replica", "--user", "replica")
        for printed in (*asking(), *asking(*api), *asking(*replica, "--pool", "open")):
            await servers.grant(printed["user"], printed)
        # A later cell's ACLs must take nothing from the first's, which every test here uses.
        later = template | {"cell": "second", "cells": {"default": 0, "second": 1}}
        for printed in coordinator_json("acl", config=servers.config("worker", later)):
            await servers.grant(printed["user"], printed)

        sections = servers.sections("admin")
        where = (
            "--kafka",
            sections["kafka"].pop("bootstrap"),
            "--redis",
            sections["redis"].pop("url"),
        )
        more = [f"--set={name}.{k}={v}" for name, each in sections.items() for k, v in each.items()]
        more += ["--set=timing.lease_ms=8000", "--replication", "1"]
        made = coordinator_json("init", "--dir", servers.folder, *where, *more)
        values = read_toml(servers.folder / made["config"]) | {"worker": {"snapshot_events": 5}}
        servers.paths = {user: servers.config(user, values) for user in LOGINS}
        yield servers
    finally:
        servers.stop()


async def test_the_product_runs_under_the_printed_acls_and_is_denied_nothing(secured):
    paths, folder, processes, handler = secured.paths, secured.folder, secured.processes, Recorder()

    def start(user, *arguments, **variables):
        return processes.start(
            user, python("coordinator", *arguments, "--config", str(paths[user])), **variables
        )

    async def cli(user, *arguments, code=0, **env):
        return await asyncio.to_thread(
            coordinator_json, *arguments, config=paths[user], code=code, env=env
        )

    def output(user):
        processes.require_running(user)
        return (folder / "logs" / f"{user}.log").read_text()

    worker, port = start("worker", "serve"), free_port()
    start("siem", "audit", "stream", "--requests")
    start("usage", "usage", "serve")
    tls = {
        f"COORDINATOR_API__{k}_FILE": f"server.{x}" for k, x in (("CERT", "crt"), ("KEY", "key"))
    }
    start("api", "api", "--listen", str(port), **tls)
    await until(
        lambda: all("assigned cells: default" in output(u) for u in ("worker", "siem", "usage"))
    )
    await cli("operator", "apply", "-f", await waiving_receipts(folder))

    async with (
        Authority.connect(paths["authority"], timeout=60) as authority,
        Replica.connect(paths["replica"], pool="open", timeout=60) as replica,
        background(replica.serve(handler)),
        Verifier.connect(paths["auditor"], timeout=60) as verifier,
    ):
        for name in ("kept", "revoked"):
            await authority.admit(name, policy=name.encode())
            await authority.wait_for(name)
        await until(lambda: len(handler.usable()) == 2)
        proof = handler.sessions[0].prove("challenge")
        assert await verifier.verify("kept", epoch=1, challenge="challenge", proof=proof)
        await authority.revoke("revoked", generation="1")
        await authority.wait_for("revoked", "stopped")
        assert [status.id for status in await authority.sandboxes()] == ["kept", "revoked"]
        assert len(await server_addresses(Config.load(paths["replica"]))) == 3

        await secured.ask("redis", "FLUSHALL")
        await secured.ask("redis", "SCRIPT", "FLUSH")
        await authority.wait_for("kept")
        assert len(await cli("operator", "replica", "list")) == 1
        running = (await cli("operator", "upgrade", "status"))["running"]
        assert {"worker", "replica"} <= {each["role"] for each in running if not each["problem"]}
        token = (await cli("authority", "token"))["token"]
        trust = ssl.create_default_context(cafile=folder / "ca.crt")
        async with httpx.AsyncClient(
            verify=trust, headers={"Authorization": f"Bearer {token}"}
        ) as http:
            url = f"https://{HOST}:{port}/v1/workspaces/default/sandboxes"
            assert (
                await http.post(url, json={"id": "web", "generation": "1"}, timeout=60)
            ).is_success
            assert (await http.get(url, timeout=60)).is_success

        assert (await cli("doctor", "doctor", "--timeout", "60"))["ok"]
        assert await cli("auditor", "sandbox", "requests", "kept") == []
        await until(lambda: cli("auditor", "usage"))
        archive = "--archive", folder / "log.archive"
        for user, *arguments in (
            ("auditor", "head", "--out", folder / "head.json"),
            ("auditor", "verify", "--head", folder / "head.json"),
            ("auditor", "diff"),
            ("auditor", "archive", "--out", archive[1]),
            ("admin", "trim", *archive, "--yes"),
        ):
            await cli(user, "audit", *arguments)

        async def checked_heads():  # a source that is slow to answer is only `unchecked`
            heads = (await cli("auditor", "audit", "verify", *archive, "--live"))["heads"]
            print(heads)
            return all(head["status"] != "unchecked" for head in heads) and heads

        assert [head["status"] for head in await until(checked_heads)] == ["matched"] * 3
        assert ("kept", 1) in handler.usable()
        assert not (denied := await secured.denials()), denied

        await one_tenant_finds_nothing_of_another(secured, cli, authority, replica)
        await secured.forget_denials()
        await cli("operator", "upgrade", "finalize")

    async with aclosing(KafkaBus(secured.superuser)) as bus:
        assert (await bus.bounds(Topic.OCSF, 0))[1] > 0
        assert (await bus.bounds(Topic.SNAPSHOTS, 0))[0] > 0  # the worker has trimmed its own
    logs = "".join(map(output, ("worker", "siem", "api")))
    assert not any(password in logs for password in secured.passwords.values())
    processes.kill("siem", "usage", "api")
    worker.send(signal.SIGTERM)
    await until(lambda: not worker.find())
    # Without `development`, it reads the topics' settings, and refuses one broker's.
    refusal = await cli("worker", "serve", code=1, COORDINATOR_DEVELOPMENT="false")
    assert "the replication factor is 1" in refusal["message"]
    assert not (denied := await secured.denials()), denied


async def one_tenant_finds_nothing_of_another(secured, cli, authority, replica):
    """Make a second tenant, and have its two accounts try every topic, key and channel."""
    folder, rival = secured.folder, "*riva[l]"  # unescaped, its pattern would match others' keys
    key, enrolment = SigningKey.generate(), SigningKey.generate()
    for name, made in (("rival.pem", key), ("rival-pool.pem", enrolment)):
        write_durably(folder / name, made.to_pem())
    declared = {
        "version": 1,
        "authorities": {"rival": {"keys": [str(key.public)]}},
        "pools": {"rival": {"receipts": "waived", "enrolment_keys": [str(enrolment.public)]}},
        "workspaces": {rival: {"authority": "rival", "namespace_uid": "rival", "pool": "rival"}},
    }
    (file := folder / "rival.yaml").write_text(json.dumps(declared))
    await cli("operator", "apply", "-f", file)
    for printed in await cli("operator", "acl", "authority", "replica", "--file", file):
        await secured.grant(printed["user"], printed)
    keys = KeyFiles(authority=folder / "rival.pem", enrolment=folder / "rival-pool.pem")
    gateway, pool = (
        Config.load(secured.paths[f"{role}.rival"]).model_copy(update={"keys": keys})
        for role in ("authority", "replica")
    )
    async with (
        Authority.connect(gateway, timeout=60) as theirs,
        Replica.connect(pool, pool="rival", timeout=60) as their_replica,
        background(their_replica.serve(Recorder())),
    ):
        await theirs.admit("their-box", workspace=rival, policy=b"their policy")
        await theirs.wait_for("their-box", workspace=rival)
        await authority.admit("private-id", pins={"pin": "private pin"}, policy=b"private policy")
        await authority.wait_for("private-id")

        async def pushed():
            before = await bus.bounds(Topic.COMMANDS, 0)
            await authority.inspect("private-id")
            await theirs.inspect("their-box", workspace=rival)
            return await bus.bounds(Topic.COMMANDS, 0) == before

        async with aclosing(KafkaBus(secured.superuser)) as bus:
            await until(pushed)
        assert not (denied := await secured.denials()), denied
        seen = b"".join([await secured.everything_readable(each) for each in (gateway, pool)])
        seen += await everything_overheard(secured, (gateway, pool), authority, their_replica)
    assert b"their-box" in seen
    assert b"their policy" in seen
    ours = Config.load(secured.paths["authority"]).key("authority").public.id
    for private in ("private", "revoked", replica.id, ours):
        assert private.encode() not in seen, private


async def everything_overheard(secured, configs, authority, their_replica):
    """Try every channel in use. Only those of replies open, and what they carry is encrypted."""
    heard, opened, channels = [], set(), await secured.ask("redis", "PUBSUB", "CHANNELS")
    async with AsyncExitStack() as exits:
        for config, channel in product(configs, channels):
            client = (await exits.enter_async_context(connect(config))).projection.client
            listener = await exits.enter_async_context(client.pubsub())
            with pytest.raises(NoPermissionError):
                await client.execute_command("PSUBSCRIBE", "*")
            if not channel.endswith(b":push:leader"):
                with pytest.raises(NoPermissionError):
                    await client.publish(channel, b"junk")
            with suppress(NoPermissionError):
                await listener.subscribe(channel)
                await listener.get_message(timeout=60)
                opened.add((channel.decode().partition("}:")[2], listener))

        async def overheard():
            await authority.inspect("private-id")
            heard.extend([await listener.get_message() for _, listener in opened])
            return b"".join(message["data"] for message in heard if message)

        data = await until(overheard)
    others = {name for name, _ in opened if not name.startswith("push:client:")}
    assert others == {f"pool:rival:push:{their_replica.id}"}
    return data


async def waiving_receipts(folder):
    key = coordinator_json("key", "generate", folder / "open.pem")["key"]
    (folder / "open.pem").replace(folder / "keys" / "enrolment.pem")
    pool = {"placement": "workspace", "receipts": "waived", "enrolment_keys": [key]}
    workspace = {"authority": "default", "namespace_uid": "default", "pool": "open"}
    declared = {"version": 1, "pools": {"open": pool}, "workspaces": {"default": workspace}}
    (folder / "open.yaml").write_text(json.dumps(declared))
    return folder / "open.yaml"


@pytest.mark.parametrize(
    ("user", "reads", "writes"),
    [
        ("replica", {"ownership"}, {"reports", "requests"}),
        ("authority", {"replies"}, {"commands", "revocations"}),
        ("auditor", {"log", "snapshots", "reports", "requests", "usage", "usage-progress"}, set()),
    ],
)
async def test_a_client_reaches_only_its_own_topics_and_cannot_write_redis(
    secured, user, reads, writes
):
    config, could_read, could_write = Config.load(secured.paths[user]), set(), set()
    async with connect(config) as connection, aclosing(KafkaBus(secured.superuser)) as root:
        for topic in Topic:
            async with root.writer() as writer:
                await writer.send([Message(topic, 0, b"something to read", b"key")])
            first, end = await root.bounds(topic, 0)
            with suppress(Unavailable):
                async with connection.bus.writer() as writer:
                    await writer.send([Message(topic, 0, b"junk", b"key")])
            if (await root.bounds(topic, 0))[1] > end:
                could_write.add(topic)
            with suppress(Unavailable):
                async with connection.bus.reader(topic, 0, first) as reader:
                    await reader.read(30)
                    could_read.add(topic)
    assert (could_read, could_write) == (reads, writes)

    async with aclosing(RedisProjection(config.redis, config.cell)) as projection:
        with pytest.raises(Unavailable, match=r"no permissions.*coordinator acl"):
            await projection.write(Write(clear=[]))
        keys = projection.keys
        for command in (
            *(
                ("SET", keys.lease(("open", "x")), "x"),
                ("HSET", keys.checkpoint, "seq", 9),
                ("DEL", keys.checkpoint),
            ),
            *(("ZADD", keys.directives(("open", "x")), 1, "x"), ("FLUSHALL",), ("KEYS", "*")),
            ("HMGET", keys.sandboxes.replace("{default}", "{other}") + "default", "box"),
        ):
            with pytest.raises(NoPermissionError):
                await secured.ask("redis", *command, user=user)


async def test_a_connection_that_cannot_be_secured_says_why_and_shows_no_secret(secured):
    folder, ports = secured.folder, secured.ports
    stranger, wrong = folder / "stranger.crt", folder / "root.password"
    anonymous = {"cert_file": None, "key_file": None}

    async def kafka(user, **changes):
        settings = KafkaSettings(**secured.sections(user)["kafka"] | changes)
        async with aclosing(KafkaBus(settings)) as bus:
            return await bus.partitions(Topic.REPORTS)

    async def kafka_admin(user, **changes):
        async with admin(KafkaSettings(**secured.sections(user)["kafka"] | changes)):
            pass

    async def redis(user, **changes):
        settings = RedisSettings(**secured.sections(user)["redis"] | changes)
        async with aclosing(RedisProjectionReader(settings, "default")) as projection:
            return await projection.checkpoint()

    assert await kafka("replica", bootstrap=f"{HOST}:{ports['TLS']}", **anonymous) == 1
    for call, user, changes, why in (
        (kafka, "worker", {"password_file": wrong}, "refused the password of worker"),
        (kafka_admin, "worker", {"password_file": wrong}, "refused the password of worker"),
        (kafka, "authority", {"password_file": wrong}, "refused the password of authority"),
        (kafka, "auditor", {"sasl": "PLAIN"}, "does not offer PLAIN"),
        (kafka, "authority", {}, "may not use topic coordinator.reports"),
        (kafka, "worker", {"ca_file": stranger}, "certificate is not trusted"),
        (kafka_admin, "worker", {"ca_file": None}, "certificate is not trusted"),
        (kafka, "worker", {"bootstrap": f"localhost:{ports['SASLTLS']}"}, "Hostname mismatch"),
        (kafka, "worker", {"tls": False, "ca_file": None}, "kafka.tls"),
        (kafka, "replica", anonymous, "cert_file"),
        (redis, "authority", {"password_file": wrong}, "refused the login .invalid username"),
        (redis, "authority", {"ca_file": stranger}, "certificate is not trusted"),
        (redis, "authority", {"url": f"rediss://localhost:{ports['redis']}"}, "Hostname mismatch"),
        (redis, "authority", anonymous, "cert_file"),
        (redis, "worker", {"sentinel_password_file": wrong}, "Sentinel.*invalid username-password"),
        (redis, "worker", {"ca_file": stranger}, "Sentinel.*certificate is not trusted"),
    ):
        with pytest.raises(Unavailable, match=why) as failure:
            await call(user, **changes)
        assert not any(secret in str(failure.value) for secret in secured.passwords.values())

    for changes, why in (
        ({"ca_file": folder / "absent"}, "kafka.ca_file .*No such file"),
        ({"ca_file": wrong}, "holds no PEM certificate"),
        ({"key_file": folder / "stranger.key"}, "whose unencrypted key is key_file"),
        ({"key_file": stranger}, "open to other users"),
    ):
        with pytest.raises(InvalidInput, match=why):
            await kafka("replica", **changes)


@pytest.fixture
def strict_by_default(monkeypatch):
    """Give every version of Python the default that 3.13 has."""
    create = ssl.create_default_context

    def strict(*arguments, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict)


async def test_a_certificate_with_no_authority_key_identifier_is_accepted(
    secured, strict_by_default
):
    strict = ssl.create_default_context(cafile=secured.folder / "ca.crt")
    with pytest.raises(ssl.SSLCertVerificationError, match="Missing Authority Key Identifier"):
        await asyncio.open_connection(HOST, secured.ports["TLS"], ssl=strict)
    for user in ("worker", "auditor", "doctor"):
        async with connect(Config.load(secured.paths[user])) as connection:
            assert await connection.bus.partitions(Topic.LOG) == 1
            assert (await connection.projection.checkpoint()).halted is None


async def test_the_collectors_certificate_is_verified_as_the_servers_are(secured):
    folder, context = secured.folder, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "legacy.crt", folder / "legacy.key")

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        writer.close()

    def post(host, root):
        with _exporter_options("", "traces")["session"] as session:
            session.trust_env = False
            return session.post(f"https://{host}:{port}", verify=str(folder / root)).status_code

    async with await asyncio.start_server(answer, HOST, port := free_port(), ssl=context):
        assert await asyncio.to_thread(post, HOST, "ca.crt") == 204
        for host, root, why in ((HOST, "stranger.crt", "issuer"), ("localhost", "ca.crt", "match")):
            with pytest.raises(requests.exceptions.SSLError, match=why):
                await asyncio.to_thread(post, host, root)
