"""`coordinator run`, as a user other than root. Its demo shows the rest."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import jwt
import psutil
import pytest
from aiohttp import web
from jsonschema import validate
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

from coordinator import Config, Phase
from coordinator.dev import bundle
from coordinator.dev.demo.confined.listeners import Listeners
from coordinator.dev.demo.confined.sandbox import (
    NOBODY,
    WORKSPACE,
    ConfinedSandbox,
    outside,
    shared_folder,
)
from coordinator.dev.demo.proxy.deployment import SANDBOX
from coordinator.dev.demo.proxy.upstream import NAME
from coordinator.dev.local.processes import HOST, free_port
from tests.real.conftest import coordinator_json, until
from tests.real.workload_api import WorkloadApi

CONNECT = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])"
INSIDE = Path(__file__).with_name("inside.py")
BOX = {"sandbox": SANDBOX, "workspace": WORKSPACE}
ON_ITS_TERMINAL = """
import fcntl, termios
from coordinator.cli import main
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
main()
"""
OLDER_KERNEL = """
from coordinator.cli import main
from coordinator.proxy.confine import file_rules
file_rules.abi = lambda: {}
main()
"""


@pytest.fixture(scope="module")
def image():
    """A root folder that has only a runtime bundle, built elsewhere, and one static program."""
    with shared_folder() as folder:
        bundle.build(folder / "built")
        (folder / "built").rename(folder / "coordinator")
        source = INSIDE.with_name("restless.c")
        subprocess.run(["cc", "-static", "-O", "-o", folder / "restless", source], check=True)
        yield folder


@pytest.fixture
def confined(proxied, image):
    @asynccontextmanager
    async def running(*routes, **settings):
        with shared_folder() as folder:
            shutil.copy(image / "restless", folder)
            async with proxied(*routes) as proxy:
                proxy.start_supervisor("alpha", "--listen", str(free_port()), **settings)
                yield ConfinedSandbox(proxy, folder, image / "coordinator" / "bin" / "python")

    return running


async def again(box, *options, **how):
    """Start another runtime for the sandbox, and have an owner dial it at once."""
    box.address = f"{HOST}:{free_port()}"
    await box.start(*options, **how)
    await box.proxy.authority.resume(**BOX, runtime_address=box.address)


async def passes(box, *arguments):
    assert await box.script(INSIDE, *map(str, arguments)) == (0, "")


@pytest.mark.long
def test_the_demo_passes_every_step():
    assert [step["ok"] for step in coordinator_json("demo", "--confined")["scenes"]] == [True] * 8


async def test_the_agent_reaches_its_own_servers_and_allowed_hosts_and_nothing_else(confined):
    async def greet_and_count(reader, writer):
        writer.write(b"hello")
        writer.write(b"%d" % len(await reader.read()))
        writer.close()

    async with confined() as box, await asyncio.start_server(greet_and_count, HOST) as database:
        proxy, port = box.proxy, database.sockets[0].getsockname()[1]
        entries = {"db": {"endpoints": [{"host": NAME, "port": port, "protocol": "tcp"}]}}
        await box.start(command=("sh", "-c", "touch started; exec sh"))
        await box.admit(None)
        await proxy.wait_for_log(WORKSPACE, "cannot start yet: 'the sandbox has no policy'")
        assert not (box.work / "started").exists()
        await proxy.authority.revise(**BOX, policy=box.policy(entries))
        await passes(box, "own_servers")
        await passes(box, "as_other_programs_do")
        await passes(box, "database", port, proxy.upstream.port)
        await passes(box, "other_processes", box.process.pid)
        with Listeners(box.elsewhere) as listeners:
            await passes(box, "race", listeners.addresses["IPv4"][0][1])

        variables = dict(
            line.partition("=")[::2] for line in (await box.shell("env"))[1].split("\n")
        )
        assert variables["API_TOKEN"] == "openshell:resolve:env:API_TOKEN"
        roots = (proxy.folder / "ca" / "bundle.pem").read_text()
        assert (await box.shell("cat $NODE_EXTRA_CA_CERTS"))[1].startswith(roots.strip())
        schemas = OcsfJsonSchemaEmbedded(get_ocsf_schema(version="1.8.0"))
        schema = schemas.get_class_schema("network_activity", ["security_control", "host"])
        assert {each["dst_endpoint"]["domain"] for each in proxy.decisions()} == {
            NAME,
            "other.test",
        }
        for each in proxy.decisions():
            validate(each, schema)

        # The network may be revised, and the files may not.
        wider = box.policy(entries, filesystem_policy={"read_only": ["/"]})
        await proxy.authority.revise(**BOX, policy=wider)
        await proxy.wait_for_log(WORKSPACE, "the agent is frozen")

        async def rejection():
            status = await proxy.authority.inspect(**BOX)
            return status.rejected and status.message

        assert "fixed once the agent has started" in await until(rejection)
        await proxy.authority.revise(**BOX, policy=box.policy({}))
        assert (await box.script(INSIDE, "database", str(port), "1"))[0] == 1


@pytest.mark.clients
async def test_each_resolver_finds_an_allowed_host(confined):
    node = os.path.realpath(shutil.which("node"))
    async with confined() as box:
        shutil.copy(node, box.folder)
        await box.start()
        await box.admit(box.policy({"db": {"endpoints": [{"host": NAME, "port": 5432}]}}))
        await passes(box, "as_musl_does")
        for call in ("lookup", "resolve4"):
            script = f"require('dns').promises.{call}('{NAME}').then(console.log)"
            assert "198.18." in (await box.shell(f'../node -e "{script}"'))[1]


async def test_no_process_escapes_a_freeze_or_outlives_the_runtime(confined):
    async with confined() as box:
        proxy, counts = box.proxy, [box.work / name for name in ("hop", "timer")]

        def sizes():
            return [each.stat().st_size for each in counts]

        async def all_go_on():
            before = sizes()
            await until(
                lambda: all(now > then + 20 for now, then in zip(sizes(), before, strict=True))
            )

        async def all_stand_still():
            before = sizes()
            await asyncio.sleep(0.3)  # the time in which nothing must happen
            assert sizes() == before

        async def start_them():
            for each in counts:
                await box.shell(f": > {each.name}; ../restless {each.name} >> {each.name} 2>&1 &")
            await all_go_on()

        await box.start()
        await box.admit(box.policy({}))
        await start_them()
        for freezes in (1, 2):
            await proxy.authority.suspend(**BOX)
            await until(lambda n=freezes: proxy.log(WORKSPACE).count("the agent is frozen") == n)
            await all_stand_still()
            await proxy.authority.wait_for(SANDBOX, Phase.SUSPENDED, workspace=WORKSPACE)
            await proxy.authority.resume(**BOX)
            await all_go_on()
        box.child.stdin.write(b"exit 5\n")
        box.child.stdin.flush()
        assert await box.exit_status() == 5
        await all_stand_still()

        await again(box)
        await box.shell("setsid sleep 600 > /dev/null 2>&1 &")
        await box.shell("sh -c 'true &'")
        runtime = psutil.Process(box.process.pid)
        await until(
            lambda: sorted(p.name() for p in runtime.children()[0].children()) == ["sh", "sleep"]
        )
        everyone = runtime.children(recursive=True)
        runtime.kill()
        await until(lambda: not any(p.is_running() and p.status() != "zombie" for p in everyone))


async def test_a_pin_follows_a_resume_elsewhere_and_a_revocation_ends_a_frozen_agent(confined):
    async with confined() as box:
        proxy, tool = box.proxy, box.work / "tool"
        endpoint = {"host": NAME, "port": proxy.upstream.port, "protocol": "rest", "access": "full"}
        fetch = f"./tool -sS {proxy.upstream.url}/"
        await box.start()
        await box.admit(
            box.policy({"api": {"endpoints": [endpoint], "binaries": [{"path": str(tool)}]}})
        )
        assert (await box.shell(f"cp $(command -v curl) tool && {fetch}"))[0] == 0
        await proxy.authority.suspend(**BOX)
        proxy.processes.kill(WORKSPACE)
        await again(box)
        assert (await box.shell(fetch))[0] == 0
        await box.shell("cp tool new && echo >> new && mv new tool")
        await proxy.authority.suspend(**BOX)
        proxy.processes.kill(WORKSPACE)
        await again(box)
        assert "403" in (await box.shell(fetch))[1]
        await until(lambda: "has changed since its first use" in str(proxy.decisions()))

        await proxy.authority.suspend(**BOX)
        await proxy.authority.wait_for(SANDBOX, Phase.SUSPENDED, workspace=WORKSPACE)
        await proxy.authority.revoke(**BOX)
        assert (await box.exit_status(), "'revoked'" in box.process.output()) == (1, True)


async def test_signals_the_terminal_and_the_status_pass_through(confined):
    async with confined() as box:
        await box.start()
        box.child.terminate()
        assert await box.exit_status() == 128 + signal.SIGTERM

        await box.start(command=("sh", "-c", "trap 'exit 42' TERM; touch up; sleep 600 & wait"))
        await box.admit(box.policy({}))
        await until((box.work / "up").exists)
        box.child.send_signal(signal.SIGTSTP)
        box.child.terminate()
        assert await box.exit_status() == 42

        await again(box)
        await box.shell("true")
        box.child.stdin.write(b"trap 'touch told' TERM; touch ready; while :; do sleep 0.1; done\n")
        box.child.stdin.flush()
        await until((box.work / "ready").exists)
        box.child.terminate()
        await until((box.work / "told").exists)
        await box.proxy.authority.suspend(**BOX)
        assert await box.exit_status() == 128 + signal.SIGTERM

        await again(box, command=("no-such-program",))
        assert (await box.exit_status(), "cannot run" in box.process.output()) == (127, True)

        master, slave = os.openpty()
        box.program = [str(box.python), "-c", ON_ITS_TERMINAL]
        script = "trap 'echo >> interrupts' INT; head -n 1 /dev/tty > typed; read b; read c; exit 3"
        await again(box, command=("sh", "-c", script), stdin=slave, stdout=slave)
        os.write(master, b"hello\n")
        await until(lambda: (box.work / "typed").exists() and (box.work / "typed").read_text())
        os.write(master, b"\x1a\x03")
        await until((box.work / "interrupts").exists)
        os.write(master, b"\n\n")
        assert (await box.exit_status(), (box.work / "interrupts").read_text()) == (3, "\n")
        os.close(master)
        os.close(slave)


async def test_what_a_kernel_cannot_enforce_stops_the_start(confined):
    async with confined() as box:

        async def on_kernel(version, *options, **how):
            box.program = [str(box.python), "-c", OLDER_KERNEL.format(version)]
            await again(box, *options, **how)

        async def stops_because(words):
            assert (await box.exit_status(), words in box.process.output()) == (1, True)

        await box.admit(box.policy({}))
        await on_kernel(5)
        await passes(box, "other_processes", box.process.pid)
        box.proxy.processes.kill(WORKSPACE)
        await on_kernel(0)
        await stops_because("this kernel has no Landlock")
        await box.proxy.authority.revise(
            **BOX, policy=box.policy({}, landlock={"compatibility": "best_effort"})
        )
        await on_kernel(0)
        await stops_because(f"the agent could read {box.key_file}")
        await on_kernel(2)
        assert (await box.shell(f"cat {box.key_file}"))[0] == 1
        box.proxy.processes.kill(WORKSPACE)
        strict = {"landlock": {"compatibility": "hard_requirement"}}
        missing = box.policy({}, filesystem_policy={"read_only": ["/usr", "/absent"]}, **strict)
        await box.proxy.authority.revise(**BOX, policy=missing)
        await on_kernel(6)
        await stops_because("/absent is missing")


async def test_a_command_goes_on_through_the_next_owner_unless_exec_is_off(confined):
    async with confined() as box:
        proxy = box.proxy
        await box.start()
        await box.admit(box.policy({}))
        first = await proxy.serving(WORKSPACE)
        proxy.start_supervisor("bravo", "--listen", str(free_port()))
        script = "touch up; until [ -e go ]; do sleep 0.05; done; wc -c; echo secret >&2; exit 9"
        given = bytes(5 << 20)
        session = asyncio.create_task(
            outside(*box.command("exec", "--", "sh", "-c", script), given=given)
        )
        on_a_terminal = await outside(*box.command("exec", "--tty", "--", "tty"))
        assert (on_a_terminal[0], "/dev/pts/" in on_a_terminal[1]) == (0, True)
        await until((box.work / "up").exists)
        await proxy.wait_for_log("bravo", "joined pool")
        await proxy.operator.drain(first.owner_id, deadline=1)
        await proxy.serving(WORKSPACE, first.epoch)
        await proxy.authority.suspend(**BOX)
        await proxy.authority.wait_for(SANDBOX, Phase.SUSPENDED, workspace=WORKSPACE)
        await asyncio.sleep(0.5)  # in which the open command must not wake it
        assert (await proxy.authority.inspect(**BOX)).phase == "suspended"
        await proxy.authority.resume(**BOX)
        (box.work / "go").touch()
        status, printed = await session
        assert (status, sorted(printed.split())) == (9, [str(len(given)), "secret"])
        records = [each for each in proxy.decisions() if each["firewall_rule"]["name"] == "exec"]
        caller = Config.load(proxy.config).key("authority").public.id
        assert {(r["unmapped"]["command"], r["actor"]["user"]["uid"]) for r in records} == {
            ("sh", caller),
            ("tty", caller),
        }
        assert "secret" not in str(records)

        proxy.processes.kill(WORKSPACE)
        await again(box, "--no-exec")
        await box.shell("true")
        status, said = await outside(*box.command("exec", "--", "true"))
        assert (status, "--no-exec" in said) == (1, True)


@pytest.mark.long
async def test_the_bundle_runs_in_a_root_folder_that_has_no_python(confined, image):
    async with confined(allow_exec=False) as box:
        for name in ("proc", "tmp", "keys"):
            (image / name).mkdir()
        shutil.copy(box.key_file, image / "keys")
        box.key_file = Path("/keys/box.pem")
        own_root = (
            "unshare",
            "--map-root-user",
            "--pid",
            "--kill-child",
            "--mount-proc",
            f"--root={image}",
        )
        box.program = [*own_root, "/coordinator/bin/coordinator"]
        await box.admit(b"version: 1")
        as_is = {"user": None, "group": None, "extra_groups": None}
        await again(box, command=["/restless"], **as_is)
        assert await box.exit_status() == 9, box.process.output()

        await again(box, command=["/restless", "timer"], **as_is)
        assert await asyncio.to_thread(box.child.stdout.read, 1) == b"t"
        status, said = await outside(*box.command("exec", "--", "/restless"))
        assert (status, "allow_exec: false" in said) == (1, True)


async def test_root_starts_the_agent_as_the_policys_user(confined):
    if os.getuid():
        pytest.skip("only root can change its user")
    async with confined() as box:
        await box.start(user=None, group=None, extra_groups=None)
        await box.admit(
            box.policy({}, process={"run_as_user": NOBODY, "run_as_group": str(NOBODY)})
        )
        assert await box.shell("id -u; id -G") == (0, f"{NOBODY}\n{NOBODY}")
        assert await box.shell("grep -c 'Cap[PE].*\t0*$' /proc/self/status") == (0, "2")
        await passes(box, "own_servers")


async def test_an_identity_is_fetched_and_renewed_and_the_agent_cannot_ask(confined):
    api, exchanged = WorkloadApi(), []

    async def token(request):
        exchanged.append((await request.post())["subject_token"])
        return web.json_response({"access_token": "exchanged", "expires_in": 0.001})

    async with confined(web.post("/token", token)) as box:
        proxy, socket = box.proxy, box.elsewhere / "agent.sock"
        jwk = jwt.algorithms.ECAlgorithm.to_jwk(api.key.public_key(), as_dict=True)
        (proxy.folder / "bundle.json").write_text(json.dumps({"keys": [jwk | {"kid": "one"}]}))
        endpoint = {"host": NAME, "port": proxy.upstream.port}
        provider = {"workspace": WORKSPACE, "sandboxes": ["*"], "key": "API_TOKEN"}
        provider |= {"exchange": {"url": f"http://{HOST}:{proxy.upstream.plain_port}/token"}}
        trust = {"trust_bundle": "bundle.json", "id": "spiffe://test/{workspace}/{sandbox}"}
        proxy.provide(
            {WORKSPACE: provider | {"endpoints": [endpoint]}}, spiffe=trust | {"audience": "sts"}
        )

        await box.start(f"--spiffe-socket={socket}", "--spiffe-audience=sts")
        assert "the Workload API gave no SVID" in box.process.output()
        await box.admit(
            box.policy({"api": {"endpoints": [endpoint | {"protocol": "rest", "access": "full"}]}})
        )

        async def has_used_two():
            await box.shell(f'curl -s -H "Authorization: Bearer $API_TOKEN" {proxy.upstream.url}')
            return len(set(exchanged)) >= 2

        async with api.listening(socket):
            await until(has_used_two)
            status, said = await box.shell(f"{box.python} -c '{CONNECT}' {socket}")
        assert (status, "ConnectionRefusedError" in said) == (1, True)
        assert set(exchanged) <= set(api.issued)
        assert proxy.upstream.seen[-1]["headers"]["authorization"] == "Bearer exchanged"
        assert not any(each in box.process.output() for each in api.issued)
