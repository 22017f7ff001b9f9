"""The steps of the demo of a confined agent. Each checks what it says."""

import asyncio
import json
import os
import secrets
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from coordinator import InvalidInput, Phase
from coordinator.dev.demo.cell import demo_cell, expect, until
from coordinator.dev.demo.confined import ways_round
from coordinator.dev.demo.confined.listeners import Listeners
from coordinator.dev.demo.confined.sandbox import (
    WORKSPACE,
    ConfinedSandbox,
    interpreter_for_others,
    outside,
    shared_folder,
)
from coordinator.dev.demo.proxy.deployment import SANDBOX, ProxyDeployment
from coordinator.dev.demo.proxy.upstream import NAME
from coordinator.dev.local.processes import HOST, free_port
from coordinator.proxy.confine.host import require_support

LEASE_S = 10
WATCHED_S = 0.5


@asynccontextmanager
async def set_up() -> AsyncIterator[ConfinedSandbox]:
    require_support()
    if missing := [name for name in ("curl", "ssh", "scp") if not shutil.which(name)]:
        raise InvalidInput(f"this demo needs {missing[0]}")
    with shared_folder() as folder:
        interpreter = interpreter_for_others(folder)
        async with demo_cell(LEASE_S) as cell:
            proxy = ProxyDeployment(cell.stack.config, cell.authority, cell.operator)
            async with proxy.running():
                yield ConfinedSandbox(proxy, folder, interpreter)


async def start(box: ConfinedSandbox) -> str:
    proxy, curl = box.proxy, shutil.which("curl", path="/usr/bin:/bin") or ""
    endpoint = {"host": NAME, "port": proxy.upstream.port, "protocol": "rest", "access": "full"}
    binaries = [{"path": curl}, {"path": str(box.work / "tool")}]
    proxy.start_supervisor("alpha", "--listen", str(free_port()))
    await box.start(command=("sh", "-c", "touch started; exec sh"))
    await proxy.wait_for_log("alpha", "joined pool")
    expect(not (box.work / "started").exists(), "the agent to wait for an owner")
    await box.admit(box.policy({"api": {"endpoints": [endpoint], "binaries": binaries}}))
    expect(await box.shell("id -u") == (0, str(box.user)), "the agent to run as its user")
    proxy.start_supervisor("bravo", "--listen", str(free_port()))
    return (
        f"`coordinator run` runs as user {box.user}. Its agent, a shell, started only when alpha "
        f"had delivered the policy, which lets {curl} and one tool reach {proxy.upstream.url}."
    )


async def program(box: ConfinedSandbox) -> str:
    await _expect_allowed(box, "curl")
    await box.shell("cp $(command -v curl) renamed")
    await _expect_denied(box, "./renamed", "renamed may not reach")
    return (
        "curl is allowed, and the upstream gets the real secret in place of its placeholder. A "
        "renamed copy of curl is denied, and the decision log names it."
    )


async def replace(box: ConfinedSandbox) -> str:
    proxy = box.proxy
    await box.shell("cp $(command -v curl) tool")
    await _expect_allowed(box, "./tool")
    before = await proxy.serving(WORKSPACE)
    await proxy.wait_for_log("bravo", "joined pool")
    await proxy.operator.drain(before.owner_id or "")
    after = await proxy.serving(WORKSPACE, before.epoch)
    await _expect_allowed(box, "./tool")
    await box.shell("cp tool new && echo >> new && mv new tool")
    await _expect_denied(box, "./tool", "has changed since its first use")
    return (
        f"The tool was first used under {before.owner}. {after.owner} took over, the agent "
        "replaced the tool's file, and the new one is denied."
    )


async def files(box: ConfinedSandbox) -> str:
    expect((await box.shell("echo ok > inside"))[0] == 0, "a write to its workdir to pass")
    runtime = box.process.pid
    for attempt in (
        f"echo no > {box.elsewhere}/outside",
        f"cat {box.key_file}",
        f"rm {box.key_file}",
        f"head -c 1 /proc/{runtime}/environ",
        f"kill -0 {runtime}",
    ):
        status, said = await box.shell(f"LC_ALL=C; export LC_ALL; {attempt}")
        refused = "Permission denied" in said or "not permitted" in said
        expect(status and refused, f"`{attempt}` to be refused, and not to say {said!r}")
    return (
        "It can write in its workdir, and not in another folder of its own user's. It cannot read "
        "the runtime's key, though the policy covers that folder, nor inspect or signal the "
        "runtime."
    )


async def network(box: ConfinedSandbox) -> str:
    with Listeners(box.elsewhere) as listeners:
        status, said = await box.script(Path(ways_round.__file__), json.dumps(listeners.addresses))
        expect(status == 0, f"the attempts to run: {said}")
        outcomes: dict[str, str | None] = json.loads(said)
        passed = [name for name, error in outcomes.items() if error is None]
        expect(not passed, f"every way round to be blocked, and not {passed}")
        expect(not listeners.received(), "no byte to reach a listener")
    await _expect_allowed(box, "curl --noproxy '*'")
    return (
        f"{len(outcomes)} ways round were tried against the demo's own listeners, with TCP, UDP, "
        "DNS, raw and Unix sockets and io_uring, and all failed. Told to ignore the proxy, curl "
        f"still reaches {NAME} by name, through its owner."
    )


async def freeze(box: ConfinedSandbox) -> str:
    proxy, ticks = box.proxy, box.work / "ticks"

    async def grows() -> bool:
        return ticks.exists() and ticks.stat().st_size > size

    async def is_frozen() -> bool:
        return proxy.log(WORKSPACE).count("the agent is frozen") > freezes

    size, freezes = 0, proxy.log(WORKSPACE).count("the agent is frozen")
    await box.shell("setsid sh -c 'while :; do echo; sleep 0.01; done' > ticks 2>&1 &")
    await until(grows, "the agent to count")
    await proxy.authority.suspend(SANDBOX, workspace=WORKSPACE)
    await proxy.authority.wait_for(SANDBOX, Phase.SUSPENDED, workspace=WORKSPACE)
    await until(is_frozen, "the agent to be frozen")
    size = ticks.stat().st_size
    await asyncio.sleep(WATCHED_S)
    expect(not await grows(), "no progress without an owner")
    woken = await outside(*box.command("exec", "--", "echo", "awake"))
    expect(woken == (0, "awake"), f"`sandbox exec` to wake it, and not to give {woken}")
    await until(grows, "the agent to go on")
    await _expect_denied(box, "./tool", "has changed since its first use")
    return (
        "While the sandbox had no owner, a loop that had left its process group made no progress. "
        "`sandbox exec` woke the sandbox, and the loop went on. The replaced tool is still denied."
    )


async def enter(box: ConfinedSandbox) -> str:
    session = f"tty; echo no > {box.elsewhere}/outside; exit 7\n".encode()
    (sent := box.proxy.folder / "sent").write_text(text := secrets.token_hex(100_000))
    shell, copy = await asyncio.gather(
        outside("ssh", "-tt", *box.ssh_options(), SANDBOX, given=session),
        outside("scp", *box.ssh_options(), str(sent), f"{SANDBOX}:copied"),
    )
    is_confined = shell[0] == 7 and not (box.elsewhere / "outside").exists()
    expect(is_confined and "/dev/pts/" in shell[1], f"a confined shell, and not {shell}")
    expect(copy[0] == 0, f"scp to copy a file, and not to say {copy[1]!r}")
    inside, local = free_port(), free_port()
    await box.shell(f"{box.python} -I -m http.server {inside} > /dev/null 2>&1 &")
    box.proxy.processes.start("forward", box.command("forward", f"{local}:{inside}"))

    async def fetched() -> bool:
        url = f"http://{HOST}:{local}/copied"
        return await outside("curl", "-s", "--noproxy", "*", url) == (0, text)

    await until(fetched, "the copied file to come back through the forwarded port")
    return (
        "ssh gave a shell on a terminal, under the same confinement. scp copied a file in, and it "
        "came back from the agent's own web server through `sandbox forward`."
    )


async def revoke(box: ConfinedSandbox) -> str:
    async def has_begun() -> int | None:
        with suppress(OSError, ValueError):
            return int((box.work / "pid").read_text())
        return None

    waiting = box.command("exec", "--", "sh", "-c", "echo $$ > pid; exec sleep 600")
    session = asyncio.create_task(outside(*waiting))
    pid = await until(has_begun, "a command to start")
    await box.proxy.authority.revoke(SANDBOX, workspace=WORKSPACE, generation="1")
    status, said = await session
    expect(status == 1 and "stopped" in said, f"the session to be cut, and not to say {said!r}")
    expect(await box.exit_status() == 1, "the runtime to exit")
    expect(not Path(f"/proc/{pid}").exists(), "the command to be gone")
    rules = {each.get("firewall_rule", {}).get("name") for each in box.proxy.decisions()}
    expect({"exec", "ssh", "forward"} <= rules, "each way in to be in the decision log")
    return (
        "The revocation cut an open `sandbox exec`, and ended the agent with all of its processes. "
        "The decision log has each exec, SSH session and forwarded connection."
    )


STEPS: dict[str, Callable[[ConfinedSandbox], Awaitable[str]]] = {
    step.__name__: step for step in (start, program, replace, files, network, freeze, enter, revoke)
}


async def _call(box: ConfinedSandbox, client: str) -> tuple[int, str]:
    header = '-H "Authorization: Bearer $API_TOKEN"'
    return await box.shell(f"{client} -sSf {header} {box.proxy.upstream.url}/data")


async def _expect_allowed(box: ConfinedSandbox, client: str) -> None:
    seen = box.proxy.upstream.seen
    before, (status, said) = len(seen), await _call(box, client)
    expect(
        status == 0 and len(seen) == before + 1, f"{client} to be allowed, and not to say {said!r}"
    )
    secret = box.proxy.secrets[WORKSPACE]
    expect(seen[-1]["headers"]["authorization"] == f"Bearer {secret}", "the real secret to be sent")


async def _expect_denied(box: ConfinedSandbox, client: str, why: str) -> None:
    before, (status, said) = len(box.proxy.upstream.seen), await _call(box, client)
    expect(status and "403" in said, f"{client} to be denied, and not to say {said!r}")
    expect(len(box.proxy.upstream.seen) == before, "nothing to reach the upstream")

    async def is_logged() -> bool:
        denials = (each for each in box.proxy.decisions() if why in each.get("message", ""))
        path = os.path.realpath(box.work / client)
        return any(each["actor"]["process"]["file"]["path"] == path for each in denials)

    await until(is_logged, f"a denial of {client} in the decision log")
