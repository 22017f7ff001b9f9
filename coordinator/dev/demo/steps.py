"""The demo's steps. Each acts, checks the result, and only then returns the text to print."""

import asyncio
import signal
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from coordinator import Phase, Reason, Refused, SandboxStatus
from coordinator.dev.demo.cell import LEASE_S, DemoCell, expect, until
from coordinator.engine.rules.status import sandbox_status
from coordinator.replay.log_reader import replay
from coordinator.transport.connection import connect

REPLICAS = ("alpha", "bravo", "charlie")
SANDBOXES = [f"box-{number}" for number in range(1, 7)]
OPEN_POLICY, TIGHT_POLICY = "allow: [api.example.com, docs.example.com]", "allow: [api.example.com]"


async def start(cell: DemoCell) -> str:
    for name in REPLICAS:
        cell.start_replica(name)

    async def joined() -> bool:
        return sum(r.state == "live" for r in await cell.operator.replicas()) == len(REPLICAS)

    await until(joined, "three replicas to join")
    kafka, redis = cell.stack.address("kafka"), cell.stack.address("redis")
    return (
        f"Kafka is on {kafka} and Redis on {redis}, with one worker. "
        f"Replicas {', '.join(REPLICAS)} have joined, on {LEASE_S} s leases."
    )


async def admit(cell: DemoCell) -> str:
    statuses = await asyncio.gather(*(_admit(cell, sandbox) for sandbox in SANDBOXES))
    for status in statuses:
        signed = status.epoch in cell.runtimes[status.id].receipts
        expect(signed and not status.receipts_waived, f"a receipt from {status.id}'s runtime")
    return f"{len(statuses)} sandboxes are active on their runtimes' receipts: {_spread(statuses)}."


async def suspend_and_resume(cell: DemoCell) -> str:
    before = await cell.wait_until_writing("box-1")
    await cell.authority.suspend("box-1")
    suspended = await cell.authority.wait_for("box-1", Phase.SUSPENDED)
    expect(suspended.owner is None, "a suspended sandbox to have no owner")
    cell.runtimes["box-1"].fence.suspend()
    newcomer = await _admit(cell, "box-7")
    cell.runtimes["box-1"].fence.restore()
    await cell.authority.resume("box-1")
    after = await cell.wait_until_writing("box-1", before.epoch)
    expect(after.owner != before.owner, "box-1 to resume on another replica")
    return (
        f"box-1 was suspended on {before.owner} at epoch {before.epoch}, box-7 went to "
        f"{newcomer.owner}, and box-1 resumed on {after.owner} at epoch {after.epoch}."
    )


async def revise(cell: DemoCell) -> str:
    revised = await cell.authority.revise("box-2", policy=TIGHT_POLICY.encode())

    async def enforced() -> bool:
        return cell.runtimes["box-2"].writes[-1][2] == TIGHT_POLICY

    await until(enforced, "box-2's owner to act under the new policy")
    status = await cell.wait_until_writing("box-2")
    expect(status.applied_policy_revision == revised.policy_revision, "an acknowledgement")
    return (
        f"box-2 got policy revision {status.policy_revision}. "
        f"{status.owner} fetched it by digest, acknowledged it and acts under it."
    )


async def kill(cell: DemoCell) -> str:
    held, moved, seconds = await _fail_replica(cell, "alpha", signal.SIGKILL)
    return (
        f"alpha was killed. After {seconds:.1f} s its {len(held)} sessions are active at higher "
        f"epochs: {_spread(moved)}."
    )


async def pause(cell: DemoCell) -> str:
    held, moved, seconds = await _fail_replica(cell, "bravo", signal.SIGSTOP)
    cell.replicas["bravo"].send(signal.SIGCONT)
    refusals = [await cell.probe(session) for session in held]
    expect(all(r["sdk"] and r["runtime"] for r in refusals), "every stale session to be refused")
    return (
        f"bravo was paused for {seconds:.1f} s and its {len(held)} sessions moved: "
        f"{_spread(moved)}. Resumed, it tried them all.\n"
        f"Its own SDK refused: {refusals[0]['sdk']}.\n"
        f"The runtime refused: {refusals[0]['runtime']}."
    )


async def revoke(cell: DemoCell) -> str:
    before = await cell.wait_until_writing("box-3")
    expect((await cell.probe(before))["sdk"] is None, "box-3 to be usable before its revocation")
    began = time.monotonic()
    await cell.authority.revoke("box-3", generation=before.generation or "")
    stopped = await cell.authority.wait_for("box-3", Phase.STOPPED)
    seconds = time.monotonic() - began
    expect((await cell.probe(before))["sdk"], f"{before.owner} to have lost box-3")
    reason = None
    try:
        await cell.authority.resume("box-3")
    except Refused as refusal:
        reason = refusal.reason
    expect(reason == Reason.GENERATION_RETIRED, "a revoked generation not to resume")
    return (
        f"box-3 was {stopped.reason}, and {before.owner} released it in {seconds * 1000:.0f} ms. "
        f"Resuming it is refused: {reason}."
    )


async def audit(cell: DemoCell) -> str:
    async with connect(cell.config) as connection:
        chain = await replay(connection)

        async def equal() -> list[SandboxStatus] | None:
            await replay(connection, chain)
            replayed = [sandbox_status(row) for _, row in sorted(chain.state.sandboxes.items())]
            return replayed if replayed == await cell.authority.sandboxes() else None

        statuses = await until(equal, "the replayed log to equal Redis")
    for sandbox, runtime in cell.runtimes.items():
        epochs = [epoch for epoch, _, _ in runtime.writes]
        owners = {(epoch, replica) for epoch, replica, _ in runtime.writes}
        expect(epochs == sorted(epochs), f"{sandbox}'s epochs never to fall")
        expect(len(owners) == len(set(epochs)), f"one owner for each of {sandbox}'s epochs")
    writes = sum(len(runtime.writes) for runtime in cell.runtimes.values())
    return (
        f"Replaying {chain.end.seq} signed batches from the root key gives the {len(statuses)} "
        f"statuses that Redis holds. In {writes} writes, no runtime saw an epoch fall or shared."
    )


STEPS: dict[str, Callable[[DemoCell], Awaitable[str]]] = {
    "start": start,
    "admit": admit,
    "resume": suspend_and_resume,
    "revise": revise,
    "kill": kill,
    "pause": pause,
    "revoke": revoke,
    "replay": audit,
}


async def _admit(cell: DemoCell, sandbox: str) -> SandboxStatus:
    key = cell.runtimes.add(sandbox, cell.config.root)
    await cell.authority.admit(sandbox, runtime_key=key, policy=OPEN_POLICY.encode())
    return await cell.wait_until_writing(sandbox)


async def _fail_replica(
    cell: DemoCell, replica: str, how: signal.Signals
) -> tuple[list[SandboxStatus], list[SandboxStatus], float]:
    statuses = [await cell.wait_until_writing(sandbox) for sandbox in cell.runtimes]
    held = [status for status in statuses if status.owner == replica]
    expect(held, f"{replica} to hold sessions")
    began = time.monotonic()
    cell.replicas[replica].send(how)
    moved = [await cell.wait_until_writing(status.id, status.epoch) for status in held]
    expect(all(status.owner != replica for status in moved), f"the sessions to leave {replica}")
    return held, moved, time.monotonic() - began


def _spread(statuses: list[SandboxStatus]) -> str:
    owners = Counter(status.owner or "" for status in statuses)
    return ", ".join(f"{count} on {owner}" for owner, count in sorted(owners.items()))
