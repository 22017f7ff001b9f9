"""Each scene acts, checks what happened, and only then returns its line."""

import asyncio
import json
import shutil
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from coordinator import InvalidInput, Phase
from coordinator.dev.demo.proxy.agent import Events
from coordinator.dev.demo.proxy.site import SANDBOX, WORKSPACES, Site
from coordinator.dev.demo.stage import expect, set_stage, until

LEASE_S = 5
ACME, GLOBEX = WORKSPACES
METHODS = {ACME: "GET", GLOBEX: "POST"}
"""What each may do, and the other may not."""


@asynccontextmanager
async def set_up() -> AsyncIterator[Site]:
    if not shutil.which("curl"):
        raise InvalidInput("this demo needs curl")
    async with set_stage(LEASE_S) as stage:
        site = Site(stage.stack.config, stage.authority, stage.operator)
        async with site.running():
            yield site


async def start(site: Site) -> str:
    site.start_supervisor("alpha")
    policies = {w: site.policy(f"{method} /data", "GET /events") for w, method in METHODS.items()}
    await asyncio.gather(*(site.start_sandbox(*each) for each in policies.items()))
    expect(await _owners(site) == {"alpha"}, "one replica to own both sandboxes")
    site.start_supervisor("bravo")
    return (
        f"Workspaces {ACME} and {GLOBEX} each have a sandbox named {SANDBOX}, with a runtime of "
        f"its own. Replica alpha owns both. The upstream is {site.upstream.url}."
    )


async def share(site: Site) -> str:
    url = f"{site.upstream.url}/data"
    for workspace, other in (WORKSPACES, WORKSPACES[::-1]):
        agent, forged = site.agents[workspace], {"X-Workspace": other, "X-Sandbox-Id": SANDBOX}
        headers = [word for name, value in forged.items() for word in ("-H", f"{name}: {value}")]
        await _flows(site, workspace, *headers, "--proxy-user", f"{other}:{SANDBOX}")
        status, answer = await agent.call(METHODS[other], url, *headers)
        expect(status == 403 and answer["error"] == "policy_denied", f"{workspace} to be denied")
        async with agent.python() as client:
            statuses = []
            for method in (METHODS[workspace], METHODS[workspace], METHODS[other]):
                async with client.request(method, url, headers=forged) as response:
                    await response.read()
                    statuses.append(response.status)
        reused = len({seen["connection"] for seen in site.upstream.seen[-2:]}) == 1
        expect(reused and statuses == [200, 200, 403], "each request of a connection to be judged")
    sent = {(seen["method"], seen["headers"]["authorization"]) for seen in site.upstream.seen}
    expect(sent == {(m, f"Bearer {site.secrets[w]}") for w, m in METHODS.items()}, "no crossing")
    return (
        f"With curl and with Python, {ACME} may GET and not POST, and {GLOBEX} the reverse. Both "
        "send one placeholder, and the upstream gets each one's own secret, also over a reused "
        "connection and when each claims to be the other. The upstream repeats the secret, and the "
        "agent reads only asterisks."
    )


async def rotate(site: Site) -> str:
    site.rotate_secret(ACME)
    took = await _cuts(site, lambda: site.authority.revise(SANDBOX, workspace=ACME, auth_epoch=1))
    await _flows(site, ACME)
    return f"{ACME}'s secret was rotated. {took} Its next request carried the new secret."


async def revise(site: Site) -> str:
    tight, before = site.policy("GET /data"), site.policy("GET /data", "GET /events")
    took = await _cuts(site, lambda: site.authority.revise(SANDBOX, workspace=ACME, policy=tight))
    await site.serving(ACME)
    status, _ = await site.agents[ACME].call("GET", f"{site.upstream.url}/events")
    expect(status == 403, "the stream to be denied under the new policy")
    await site.authority.revise(SANDBOX, workspace=ACME, policy=before)
    return f"{ACME}'s policy lost /events. {took} Opening it again was denied."


async def kill(site: Site) -> str:
    await site.says("bravo", "joined pool")
    epochs, began = [(await site.serving(w)).epoch for w in WORKSPACES], time.monotonic()
    site.processes["alpha"].send(signal.SIGKILL)
    site.start_supervisor("charlie")
    await _nothing_leaves(site, ACME, epochs[0])
    for workspace, epoch in zip(WORKSPACES, epochs, strict=True):
        await site.serving(workspace, epoch)
        await _flows(site, workspace)
    seconds, owners = time.monotonic() - began, " and ".join(sorted(await _owners(site)))
    return (
        "alpha was killed. With no owner, curl got a 503 and nothing left. After "
        f"{seconds:.1f} s both flow through {owners}."
    )


async def drain(site: Site) -> str:
    await site.says("charlie", "joined pool")
    before = await site.serving(ACME)
    await site.operator.drain(before.owner_id or "")

    async def empty() -> bool:
        return before.owner not in await _owners(site)

    await until(empty, f"{before.owner} to be drained")
    for workspace in WORKSPACES:
        await _flows(site, workspace)
    await site.operator.uncordon(before.owner_id or "")
    return f"{before.owner} was drained, and both flow through {(await site.serving(ACME)).owner}."


async def resume(site: Site) -> str:
    before = await site.serving(ACME)
    await site.authority.suspend(SANDBOX, workspace=ACME)
    await site.authority.wait_for(SANDBOX, Phase.SUSPENDED, workspace=ACME)
    await _nothing_leaves(site, ACME, before.epoch)
    await site.operator.cordon(before.owner_id or "")  # or it could go back there
    await site.authority.resume(SANDBOX, workspace=ACME)
    after = await site.serving(ACME, before.epoch)
    await site.operator.uncordon(before.owner_id or "")
    expect(after.owner != before.owner, "it to resume on another replica")
    await _flows(site, ACME)
    return f"{ACME} was suspended on {before.owner}, got 503s, and resumed on {after.owner}."


async def pause(site: Site) -> str:
    before, agent = await site.serving(GLOBEX), site.agents[GLOBEX]
    old, url = before.owner or "", f"{site.upstream.url}/data"
    async with agent.python() as client:
        await (await client.post(url)).read()
        site.processes[old].send(signal.SIGSTOP)
        lent = site.log("credentials").count(f"to {before.owner_id}")
        late = client.post(f"{url}?late=openshell:resolve:env:API_TOKEN")
        [outcome] = await asyncio.gather(late, return_exceptions=True)
    after = await site.serving(GLOBEX, before.epoch)
    site.processes[old].send(signal.SIGCONT)
    await site.says(old, "has expired; joining as")
    await _flows(site, GLOBEX)
    leaked = any("late" in seen["target"] for seen in site.upstream.seen)
    expect(isinstance(outcome, Exception) and not leaked, "the waiting request to go nowhere")
    expect(site.log("credentials").count(f"to {before.owner_id}") == lent, "no secret to be lent")
    return (
        f"{old} was paused with a request of {GLOBEX}'s waiting, and {after.owner} took over. "
        f"Thawed, {old} forwarded nothing and was lent nothing."
    )


async def revoke(site: Site) -> str:
    epoch = (await site.serving(ACME)).epoch
    took = await _cuts(site, lambda: site.authority.revoke(SANDBOX, workspace=ACME, generation="1"))
    await _nothing_leaves(site, ACME, epoch)
    return f"{ACME}'s sandbox was revoked. {took} Nothing leaves it any more."


async def record(site: Site) -> str:
    decisions = site.decisions()
    written = json.dumps(decisions) + "".join(map(site.log, site.processes))
    sent = {seen["headers"]["authorization"].split()[1] for seen in site.upstream.seen}
    expect(sent and not any(secret in written for secret in sent), "no secret in any log")
    actions = Counter(decision["action"] for decision in decisions)
    expect(actions["Allowed"] and actions["Denied"], "both kinds of decision on record")
    return (
        f"The replicas wrote {actions['Allowed']} allows and {actions['Denied']} denials as OCSF. "
        f"None of the {len(sent)} secrets is in them, or in any log."
    )


SCENES: dict[str, Callable[[Site], Awaitable[str]]] = {
    scene.__name__: scene
    for scene in (start, share, rotate, revise, kill, drain, resume, pause, revoke, record)
}


async def _owners(site: Site) -> set[str]:
    return {(await site.serving(workspace)).owner or "" for workspace in WORKSPACES}


async def _flows(site: Site, workspace: str, *arguments: str) -> None:
    await site.serving(workspace)
    url = f"{site.upstream.url}/data"
    status, echoed = await site.agents[workspace].call(METHODS[workspace], url, *arguments)
    expect(status == 200, f"{workspace}'s request to be forwarded, not to get {status} {echoed}")
    secret = site.secrets[workspace]
    own = site.upstream.seen[-1]["headers"]["authorization"] == f"Bearer {secret}"
    expect(own, f"{workspace}'s request to carry its own current secret")
    masked = echoed["headers"]["authorization"] == f"Bearer {'*' * len(secret)}"
    expect(masked, f"the upstream's echo of {workspace}'s secret to be masked")


async def _nothing_leaves(site: Site, workspace: str, lost_epoch: int) -> None:
    await site.says(workspace, f"frozen at epoch {lost_epoch}\n")
    before = len(site.upstream.seen)
    status, _ = await site.agents[workspace].call(METHODS[workspace], f"{site.upstream.url}/data")
    expect((status, len(site.upstream.seen)) == (503, before), "a 503, and nothing upstream")


async def _cuts(site: Site, act: Callable[[], Awaitable[object]]) -> str:
    """Do something to one tenant while both follow a stream."""
    url = f"{site.upstream.url}/events"
    await _owners(site)
    async with site.agents[ACME].following(url) as cut, site.agents[GLOBEX].following(url) as other:
        await _runs_on(cut)
        began = time.monotonic()
        await act()

        async def ended() -> float | None:
            return cut.cut_at

        seconds = await until(ended, "the stream to be cut") - began
        expect(seconds < LEASE_S, "the stream to be cut within a lease")
        await _runs_on(other)
    return f"Its open stream was cut {seconds * 1000:.0f} ms after the call, and {GLOBEX}'s ran on."


async def _runs_on(events: Events) -> None:
    wanted = events.received + 3

    async def more() -> bool:
        expect(events.cut_at is None, "the stream to run on")
        return events.received >= wanted

    await until(more, "more events")
