import asyncio
import json
import signal
import stat
import uuid
from functools import partial
from pathlib import Path

import psutil
import pytest
import tomli_w
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from coordinator.config import read_config, read_toml
from coordinator.dev.local.processes import free_port
from coordinator.dev.local.stack import Stack
from coordinator.transport.connection import connect
from coordinator.transport.kafka.bus import admin
from coordinator.transport.ports import Topic
from tests.contract.test_golden import V1
from tests.real.conftest import coordinator, coordinator_json, until

SANDBOX = {"id", "workspace", "generation", "phase", "owner", "epoch", "policy_revision", "reason"}
REPLICA = {"id", "name", "pool", "state", "sessions", "capacity"}


async def test_every_sandbox_command(deploy, tmp_path):
    async with deploy() as cell:
        await cell.start_replica("a")
        run = partial(coordinator_json, "sandbox", config=cell.path)

        def waited(*arguments):
            return run(*arguments, "--wait", "--timeout", "60")

        policy = tmp_path / "policy.yaml"
        policy.write_text("version: 1\n")

        both = waited("admit", "box", "[red]é\u202e", "--policy", policy, "--pin", "a=b=c")
        assert [(s["phase"], s["owner"], s.keys() >= SANDBOX) for s in both] == [
            ("active", "a", True)
        ] * 2
        assert waited("suspend", "box")["owner"] is None
        assert waited("resume", "box")["epoch"] == 2
        assert waited("revise", "box")["applied_policy_revision"] == 2
        assert waited("revoke", "box")["reason"] == "revoked"
        assert run("resume", "box", code=1)["error"] == "generation_retired"
        restarted = waited("restart", "box", "--command-id", "once")
        assert (
            run("restart", "box", "--command-id", "once")["generation"] == restarted["generation"]
        )
        assert waited("revoke", "box")["generation"] == restarted["generation"] != "1"
        assert waited("delete", "box")["phase"] == "deleted"
        assert run("show", "box") == run("show", "box", "--from-log")
        assert (len(run("list")), len(run("list", "--all"))) == (1, 2)

        mixed = run("admit", "box", "fresh", code=1)
        assert [s.get("error") for s in mixed] == ["sandbox_deleted", None]
        assert run("admit", "x", "--workspace", "theirs", code=1)["error"] == "out_of_scope"
        assert run("admit", "good", "bad id", code=2)["error"] == "invalid_input"
        assert run("show", "good", code=1)["error"] == "unknown_sandbox"
        assert run("revoke", "early", "--unseen")["phase"] == "stopped"
        assert run("admit", "early", code=1)["error"] == "generation_retired"
        other = run("revoke", "fresh", "--generation", "7", "--unseen", code=1)
        assert "still" in other["message"]
        assert run("list", "--workspace", "typo", code=1)["error"] == "out_of_scope"
        late = run("admit", "late", "--protocol", "9", "--wait", "--timeout", "3", code=1)
        assert (late["error"], "no_compatible" in late["message"]) == ("wait_timed_out", True)

        table = coordinator("--config", cell.path, "sandbox", "list").stdout.splitlines()
        assert table[0].split()[:5] == ["ID", "WORKSPACE", "GENERATION", "PHASE", "OWNER"]
        assert table[1].split()[:5] == ["[red]é\\u202e", "default", "1", "active", "a"]


async def test_every_replica_command(deploy):
    async with deploy(lease_ms=4000) as cell:
        run = partial(coordinator_json, "replica", config=cell.path)
        await cell.start_replica("a")
        await cell.authority.admit("box")
        _, evicted = await cell.start_replica("b")
        assert [(r["name"], r.keys() >= REPLICA) for r in run("list")] == [("a", True), ("b", True)]

        assert run("drain", "a")[0]["state"] == "draining"
        assert (await cell.active("box", above=1)).owner == "b"
        killed, _ = await cell.start_replica("c")
        ids = {r["name"]: r["id"] for r in run("list")}
        assert run("evict", ids["b"][:8])[0]["state"] == "evicted"
        assert await asyncio.to_thread(evicted.wait) == 1
        assert (await cell.active("box", above=2)).owner == "c"

        assert ids["c"] in run("fence", "c", code=2)["message"]
        killed.send(signal.SIGKILL)
        assert run("fence", ids["c"])[0]["state"] in ("dead", "expired")
        assert run("drain", "nobody", code=1)["error"] == "unknown_replica"
        assert [(r["name"], r["state"]) for r in run("list")] == [("a", "drained")]
        assert len(run("list", "--all")) == 3


async def test_an_absent_server_or_worker_is_named_without_its_password(deploy):
    async with deploy(workers=0) as cell:
        nowhere = f"127.0.0.1:{free_port()}"
        run = partial(coordinator_json, config=cell.path, code=3)
        no_redis = {"COORDINATOR_REDIS__URL": f"redis://:hunter2@{nowhere}"}
        no_kafka = {"COORDINATOR_KAFKA__BOOTSTRAP": nowhere}
        failure = run("sandbox", "list", env=no_redis)
        assert (failure["service"], "hunter2" in json.dumps(failure)) == ("redis", False)
        for command in (("sandbox", "admit", "box"), ("replica", "run", "--name", "a")):
            failure = run(*command, "--timeout", "1", env=no_kafka)
            assert (failure["service"], nowhere in failure["message"]) == ("kafka", True)
            assert run(*command, "--timeout", "3")["service"] == "worker"


async def test_init_makes_safe_topics_and_private_keys_and_can_be_repeated(stack, tmp_path):
    prefix = f"t{uuid.uuid4().hex[:8]}"
    servers = ["--kafka", stack.address("kafka"), "--redis", f"redis://{stack.address('redis')}"]
    init = partial(coordinator_json, "init", *servers, "--prefix", prefix, "--dir")
    assert "--replication 1" in init(tmp_path, code=2)["message"]
    made = init(tmp_path, "--replication", "1")
    assert init(tmp_path, "--replication", "1") == made
    modes = [stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "keys").iterdir()]
    assert modes == [0o600] * 6
    (tmp_path / "keys/root.pem").unlink()
    assert init(tmp_path, "--replication", "1") == made  # with no cell to begin, it needs no root
    assert "another root key" in init(tmp_path / "second", "--replication", "1", code=2)["message"]

    async with admin(read_config(Path(made["config"]), {}).kafka) as client:
        log = ConfigResource(ConfigResourceType.TOPIC, f"{prefix}.log")
        [described] = await client.describe_configs([log])
    settings = {name: value for name, value, *_ in described.resources[0][4]}
    assert (settings["retention.ms"], settings["cleanup.policy"]) == ("-1", "delete")
    assert settings["unclean.leader.election.enable"] == "false"


def adding_a_cell(cell):
    cell.path.write_text(cell.path.read_text().replace("default = 0", "default = 0\nnext = 1"))
    kafka = cell.config.kafka
    servers = "--kafka", kafka.bootstrap, "--redis", "redis://kept", "--prefix", kafka.prefix
    return partial(coordinator_json, "init", *servers, "--replication=1", "--dir", cell.directory)


async def test_a_new_cell_is_never_begun_with_a_key_that_another_has_revoked(deploy):
    async with deploy() as cell:
        await cell.cli("key", "revoke", cell.config.key("enrolment").public)
        init = adding_a_cell(cell)
        assert "cell default has revoked keys.enrolment" in init(code=2)["message"]
        async with connect(cell.config) as connection:
            assert await connection.bus.bounds(Topic.LOG, 1) == (0, 0)
            (cell.directory / "keys/enrolment.pem").unlink()
            await cell.cli("key", "generate", cell.directory / "keys/enrolment.pem")
            init()
            assert await connection.bus.bounds(Topic.LOG, 1) == (0, 1)


async def test_no_cell_is_added_while_anothers_revocations_cannot_be_read(deploy):
    async with deploy(workers=0) as cell:
        await cell.connection.bus.trim(Topic.LOG, 0, 1)
        assert "cannot tell which keys" in adding_a_cell(cell)(code=3)["message"]
        async with connect(cell.config) as connection:
            assert await connection.bus.bounds(Topic.LOG, 1) == (0, 0)


def test_one_cells_acls_never_replace_anothers(tmp_path):
    values = read_toml(V1 / "coordinator.toml") | {"cells": {"first": 0, "second": 1}}
    rules = {}
    for name in values["cells"]:
        (tmp_path / "c.toml").write_text(tomli_w.dumps(values | {"cell": name}))
        for printed in coordinator_json("acl", config=tmp_path / "c.toml"):
            assert rules.setdefault(printed["user"], printed["redis"]) == printed["redis"]
    assert ("{first}" in rules["replica"], "{second}" in rules["replica-second"]) == (True, True)


def test_a_certificates_subject_is_kafkas_user_alone():
    asked = "acl", "replica", "--user", "pool", "--principal", "CN=pool,O=Acme Corp"
    printed = coordinator(*asked, config=V1 / "coordinator.toml").stdout
    assert "--allow-principal 'User:CN=pool,O=Acme Corp' --operation Read" in printed
    assert "ACL SETUSER pool on" in printed


@pytest.mark.long
async def test_the_local_stack_starts_what_is_missing_and_keeps_its_data(tmp_path):
    directory = tmp_path / "my stäck, too"
    local = partial(coordinator_json, "local")
    try:
        first = local("up", "--dir", directory, "--workers", "2", "--lease", "3")
        pids = {process["pid"]: process["role"] for process in first["processes"]}
        assert sorted(pids.values()) == ["kafka", "redis", "usage", "worker", "worker"]
        listeners = [c for pid in pids for c in psutil.Process(pid).net_connections()]
        assert {c.laddr.ip for c in listeners if c.status == "LISTEN"} == {"127.0.0.1"}
        assert local("status", "--dir", directory) == first
        admitted = coordinator_json("sandbox", "admit", "box", config=first["config"])

        [redis] = Stack(directory).running("redis")
        redis.send(signal.SIGSTOP)
        await until(lambda: redis.paused)
        assert "redis is paused" in local("up", "--dir", directory, code=3)["message"]
        redis.send(signal.SIGKILL)
        await until(lambda: not redis.find())
        assert (
            "redis process is missing" in coordinator("local", "status", "--dir", directory).stderr
        )
        second = local("up", "--dir", directory)
        assert [p["role"] for p in second["processes"] if p["pid"] not in pids] == ["redis"]

        running = Stack(directory).running()
        assert local("down", "--dir", directory)["processes"] == []
        assert not any(process.find() for process in running)
        local("up", "--dir", directory, "--workers", "1")
        assert coordinator_json("sandbox", "show", "box", config=first["config"]) == admitted
        assert read_config(Path(first["config"]), {}).timing.lease_ms == 3000
    finally:
        Stack(directory).down(0)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["sandbox", "list"], "COORDINATOR_CONFIG"),
        (["serve", "--config", "absent.toml"], "absent.toml"),
        (["sandbox", "admit"], "ID"),
        (["sandbox", "frobnicate"], "frobnicate"),
        (["sandbox", "admit", "box", "--policy", "absent.yaml"], "absent.yaml"),
        (["sandbox", "admit", "box", "--runtime-key", "abc"], "ed25519:"),
        (["sandbox", "admit", "box", "--pin", "abc"], "NAME=VALUE"),
        (["sandbox", "show", "box", "--timeout", "nan"], "duration"),
        (["local", "status", "--dir", "absent"], "no local stack"),
        (["local", "up", "--dir", "new", "--lease", "0.1"], "--lease"),
        (["init", "--dir", "new", "--kafka", "nonsense", "--redis", "redis://x"], "host:port"),
        (["init", "--dir", "new", "--kafka", "x:1", "--redis", "redis://x", "--pool", "A"], "pool"),
        (
            [
                *("init", "--dir", "new", "--kafka", "x:1", "--redis", "redis://x"),
                *("--set", "redis.password_file=absent"),
            ],
            "cannot read redis.password_file",
        ),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(arguments, named, tmp_path):
    assert named in coordinator_json(*arguments, code=2, cwd=tmp_path)["message"]
    assert list(tmp_path.iterdir()) == []
