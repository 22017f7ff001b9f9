"""The proxy demo's steps. Each acts, checks the result, and only then returns the text to print."""

import asyncio
import json
import shutil
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import psutil

from coordinator import InvalidInput, Phase
from coordinator.dev.demo.cell import demo_cell, expect, until
from coordinator.dev.demo.proxy.agent import Events
from coordinator.dev.demo.proxy.deployment import SANDBOX, WORKSPACES, ProxyDeployment

Command = Callable[..., Awaitable[object]]
LEASE_S = 5
ACME, GLOBEX = WORKSPACES
METHODS = {ACME: "GET", GLOBEX: "POST"}
"""The method that each workspace may use, and the other may not."""


@asynccontextmanager
async def set_up() -> AsyncIterator[ProxyDeployment]:
    if not shutil.which("curl"):
        raise InvalidInput("this demo needs curl")
    async with demo_cell(LEASE_S) as cell:
        proxy = ProxyDeployment(cell.stack.config, cell.authority, cell.operator)
        async with proxy.running():
            yield proxy


async def start(proxy: ProxyDeployment) -> str:
    proxy.start_supervisor("alpha")
    policies = {w: proxy.policy(f"{method} /data", "GET /events") for w, method in METHODS.items()}
    await asyncio.gather(*(proxy.start_sandbox(*each) for each in policies.items()))
    expect(await _owners(proxy) == {"alpha"}, "one replica to own both sandboxes")
    proxy.start_supervisor("bravo")
    return (
        f"Workspaces {ACME} and {GLOBEX} each have a sandbox named {SANDBOX}, with a runtime of "
        f"its own. Replica alpha owns both. The upstream is {proxy.upstream.url}."
    )


async def share(proxy: ProxyDeployment) -> str:
    url = f"{proxy.upstream.url}/data"
    for workspace, other in (WORKSPACES, WORKSPACES[::-1]):
        agent, forged = proxy.agents[workspace], {"X-Workspace": other, "X-Sandbox-Id": SANDBOX}
        headers = [word for name, value in forged.items() for word in ("-H", f"{name}: {value}")]
        await _expect_forwarded(proxy, workspace, *headers, "--proxy-user", f"{other}:{SANDBOX}")
        status, answer = await agent.call(METHODS[other], url, *headers)
        expect(status == 403 and answer["error"] == "policy_denied", f"{workspace} to be denied")
        async with agent.python() as client:
            statuses = []
            for method in (METHODS[workspace], METHODS[workspace], METHODS[other]):
                async with client.request(method, url, headers=forged) as response:
                    await response.read()
                    statuses.append(response.status)
        reused = len({seen["connection"] for seen in proxy.upstream.seen[-2:]}) == 1
        expect(reused and statuses == [200, 200, 403], "each request of a connection to be checked")
    sent = {(seen["method"], seen["headers"]["authorization"]) for seen in proxy.upstream.seen}
    expect(sent == {(m, f"Bearer {proxy.secrets[w]}") for w, m in METHODS.items()}, "own secrets")
    return (
        f"With curl and with Python, {ACME} may GET and not POST, and {GLOBEX} the reverse. Both "
        "send one placeholder, and the upstream gets each one's own secret, also over a reused "
        "connection and when each claims to be the other. The upstream repeats the secret, and the "
        "agent reads only asterisks."
    )


async def rotate(proxy: ProxyDeployment) -> str:
    proxy.rotate_secret(ACME)
    took = await _expect_stream_cut(proxy, proxy.authority.revise, auth_epoch=1)
    await _expect_forwarded(proxy, ACME)
    return f"{ACME}'s secret was rotated. {took} Its next request carried the new secret."


async def revise(proxy: ProxyDeployment) -> str:
    tight, before = proxy.policy("GET /data"), proxy.policy("GET /data", "GET /events")
    took = await _expect_stream_cut(proxy, proxy.authority.revise, policy=tight)
    await proxy.serving(ACME)
    status, _ = await proxy.agents[ACME].call("GET", f"{proxy.upstream.url}/events")
    expect(status == 403, "the stream to be denied under the new policy")
    await proxy.authority.revise(SANDBOX, workspace=ACME, policy=before)
    return f"{ACME}'s policy lost /events. {took} Opening it again was denied."


async def kill(proxy: ProxyDeployment) -> str:
    await proxy.wait_for_log("bravo", "joined pool")
    [child] = psutil.Process(proxy.processes["alpha"].pid).children()
    epochs, began = [(await proxy.serving(w)).epoch for w in WORKSPACES], time.monotonic()
    child.kill()
    for workspace, epoch in zip(WORKSPACES, epochs, strict=True):
        await proxy.serving(workspace, epoch)
        await _expect_forwarded(proxy, workspace)
    seconds, owners = time.monotonic() - began, " and ".join(sorted(await _owners(proxy)))
    return (
        f"alpha's replica was killed, and its parent process said so. After {seconds:.1f} s both "
        f"flow through {owners}."
    )


async def drain(proxy: ProxyDeployment) -> str:
    before = await proxy.serving(ACME)

    async def restarted() -> bool:
        return sum(each.state == "live" for each in await proxy.operator.replicas()) == 2

    async def empty() -> bool:
        return before.owner not in await _owners(proxy)

    await until(restarted, "alpha's new replica to join")
    async with proxy.agents[ACME].following(f"{proxy.upstream.url}/events") as events:
        await proxy.operator.drain(before.owner_id or "")
        for _ in range(5):
            await _expect_events(events)
    await until(empty, f"{before.owner} to be drained")
    for workspace in WORKSPACES:
        await _expect_forwarded(proxy, workspace)
    await proxy.operator.uncordon(before.owner_id or "")
    return (
        f"{before.owner} was drained while {ACME} read a stream, which ran on until {ACME} closed "
        f"it. Both then flow through {(await proxy.serving(ACME)).owner}."
    )


async def resume(proxy: ProxyDeployment) -> str:
    before = await proxy.serving(ACME)
    await proxy.authority.suspend(SANDBOX, workspace=ACME)
    await proxy.authority.wait_for(SANDBOX, Phase.SUSPENDED, workspace=ACME)
    await proxy.wait_for_log(ACME, f"frozen at epoch {before.epoch}\n")
    seen, url = len(proxy.upstream.seen), f"{proxy.upstream.url}/data"
    held = asyncio.create_task(proxy.agents[ACME].call(METHODS[ACME], url))
    await proxy.operator.cordon(before.owner_id or "")  # or it could go back there
    expect(not held.done() and len(proxy.upstream.seen) == seen, "its request to be held")
    await proxy.authority.resume(SANDBOX, workspace=ACME)
    after = await proxy.serving(ACME, before.epoch)
    await proxy.operator.uncordon(before.owner_id or "")
    expect(after.owner != before.owner, "it to resume on another replica")
    expect((await held)[0] == 200, "the held request to be served")
    return f"{ACME} was suspended on {before.owner}. Its request waited for {after.owner}."


async def pause(proxy: ProxyDeployment) -> str:
    before, agent = await proxy.serving(GLOBEX), proxy.agents[GLOBEX]
    old, url = before.owner or "", f"{proxy.upstream.url}/data"
    async with agent.python() as client:
        await (await client.post(url)).read()
        proxy.processes[old].send(signal.SIGSTOP)
        lent = proxy.log("credentials").count(f"to {before.owner_id}")
        late = client.post(f"{url}?late=openshell:resolve:env:API_TOKEN")
        [outcome] = await asyncio.gather(late, return_exceptions=True)
    after = await proxy.serving(GLOBEX, before.epoch)
    proxy.processes[old].send(signal.SIGCONT)
    await proxy.wait_for_log(old, "has expired; joining as")
    await _expect_forwarded(proxy, GLOBEX)
    leaked = any("late" in seen["target"] for seen in proxy.upstream.seen)
    expect(isinstance(outcome, Exception) and not leaked, "the waiting request to go nowhere")
    expect(proxy.log("credentials").count(f"to {before.owner_id}") == lent, "no secret to be lent")
    return (
        f"{old} was paused with a request of {GLOBEX}'s waiting, and {after.owner} took over. "
        f"Resumed, {old} forwarded nothing and was lent nothing."
    )


async def revoke(proxy: ProxyDeployment) -> str:
    epoch = (await proxy.serving(ACME)).epoch
    took = await _expect_stream_cut(proxy, proxy.authority.revoke, generation="1")
    await _expect_frozen(proxy, ACME, epoch)
    return f"{ACME}'s sandbox was revoked. {took} Nothing leaves it any more."


async def record(proxy: ProxyDeployment) -> str:
    decisions = proxy.decisions()
    written = json.dumps(decisions) + "".join(map(proxy.log, proxy.processes))
    sent = {seen["headers"]["authorization"].split()[1] for seen in proxy.upstream.seen}
    expect(sent and not any(secret in written for secret in sent), "no secret in any log")
    actions = Counter(decision["action"] for decision in decisions)
    expect(actions["Allowed"] and actions["Denied"], "both kinds of decision on record")
    return (
        f"The replicas wrote {actions['Allowed']} allows and {actions['Denied']} denials as OCSF. "
        f"None of the {len(sent)} secrets is in them, or in any log."
    )


STEPS: dict[str, Callable[[ProxyDeployment], Awaitable[str]]] = {
    step.__name__: step
    for step in (start, share, rotate, revise, kill, drain, resume, pause, revoke, record)
}


async def _owners(proxy: ProxyDeployment) -> set[str]:
    return {(await proxy.serving(workspace)).owner or "" for workspace in WORKSPACES}


async def _expect_forwarded(proxy: ProxyDeployment, workspace: str, *arguments: str) -> None:
    await proxy.serving(workspace)
    url = f"{proxy.upstream.url}/data"
    status, echoed = await proxy.agents[workspace].call(METHODS[workspace], url, *arguments)
    expect(status == 200, f"{workspace}'s request to be forwarded, not to get {status} {echoed}")
    secret = proxy.secrets[workspace]
    own = proxy.upstream.seen[-1]["headers"]["authorization"] == f"Bearer {secret}"
    expect(own, f"{workspace}'s request to carry its own current secret")
    masked = echoed["headers"]["authorization"] == f"Bearer {'*' * len(secret)}"
    expect(masked, f"the upstream's echo of {workspace}'s secret to be masked")


async def _expect_frozen(proxy: ProxyDeployment, workspace: str, lost_epoch: int) -> None:
    await proxy.wait_for_log(workspace, f"frozen at epoch {lost_epoch}\n")
    before = len(proxy.upstream.seen)
    status, _ = await proxy.agents[workspace].call(METHODS[workspace], f"{proxy.upstream.url}/data")
    expect((status, len(proxy.upstream.seen)) == (503, before), "a 503, and nothing upstream")


async def _expect_stream_cut(proxy: ProxyDeployment, command: Command, **fields: object) -> str:
    """Send a command for acme while both tenants read a stream. Only acme's may be cut."""
    url = f"{proxy.upstream.url}/events"
    await _owners(proxy)
    async with (
        proxy.agents[ACME].following(url) as cut,
        proxy.agents[GLOBEX].following(url) as other,
    ):
        await _expect_events(cut)
        began = time.monotonic()
        await command(SANDBOX, workspace=ACME, **fields)

        async def ended() -> float | None:
            return cut.cut_at

        seconds = await until(ended, "the stream to be cut") - began
        expect(seconds < LEASE_S, "the stream to be cut within a lease")
        await _expect_events(other)
    return f"Its open stream was cut {seconds * 1000:.0f} ms after the call, and {GLOBEX}'s ran on."


async def _expect_events(events: Events) -> None:
    wanted = events.received + 3

    async def more() -> bool:
        expect(events.cut_at is None, "the stream to run on")
        return events.received >= wanted

    await until(more, "more events")
