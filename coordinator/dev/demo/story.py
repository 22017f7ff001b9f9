"""Each scene acts, checks what happened, and only then returns its line."""

import asyncio
import signal
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from coordinator import Phase, Reason, Refused, SandboxStatus
from coordinator.dev.demo.stage import LEASE_S, Stage, expect, until
from coordinator.engine.rules.status import sandbox_status
from coordinator.replay.log_reader import replay
from coordinator.transport.connection import connect

REPLICAS = ("alpha", "bravo", "charlie")
SANDBOXES = [f"box-{number}" for number in range(1, 7)]
OPEN_POLICY, TIGHT_POLICY = "allow: [api.example.com, docs.example.com]", "allow: [api.example.com]"


async def start(stage: Stage) -> str:
    for name in REPLICAS:
        stage.start_replica(name)

    async def joined() -> bool:
        return sum(r.state == "live" for r in await stage.operator.replicas()) == len(REPLICAS)

    await until(joined, "three replicas to join")
    kafka, redis = stage.stack.address("kafka"), stage.stack.address("redis")
    return (
        f"Kafka is on {kafka} and Redis on {redis}, with one worker. "
        f"Replicas {', '.join(REPLICAS)} have joined, on {LEASE_S} s leases."
    )


async def admit(stage: Stage) -> str:
    statuses = await asyncio.gather(*(_admit(stage, sandbox) for sandbox in SANDBOXES))
    for status in statuses:
        signed = status.epoch in stage.runtimes[status.id].receipts
        expect(signed and not status.receipts_waived, f"a receipt from {status.id}'s runtime")
    return f"{len(statuses)} sandboxes are active on their runtimes' receipts: {_spread(statuses)}."


async def suspend_and_resume(stage: Stage) -> str:
    before = await stage.working("box-1")
    await stage.authority.suspend("box-1")
    asleep = await stage.authority.wait_for("box-1", Phase.SUSPENDED)
    expect(asleep.owner is None, "a suspended sandbox to have no owner")
    stage.runtimes["box-1"].fence.suspend()
    newcomer = await _admit(stage, "box-7")
    stage.runtimes["box-1"].fence.restore()
    await stage.authority.resume("box-1")
    after = await stage.working("box-1", before.epoch)
    expect(after.owner != before.owner, "box-1 to resume on another replica")
    return (
        f"box-1 was suspended on {before.owner} at epoch {before.epoch}, box-7 went to "
        f"{newcomer.owner}, and box-1 resumed on {after.owner} at epoch {after.epoch}."
    )


async def revise(stage: Stage) -> str:
    revised = await stage.authority.revise("box-2", policy=TIGHT_POLICY.encode())

    async def enforced() -> bool:
        return stage.runtimes["box-2"].writes[-1][2] == TIGHT_POLICY

    await until(enforced, "box-2's owner to act under the new policy")
    status = await stage.working("box-2")
    expect(status.applied_policy_revision == revised.policy_revision, "an acknowledgement")
    return (
        f"box-2 got policy revision {status.policy_revision}. "
        f"{status.owner} fetched it by digest, acknowledged it and acts under it."
    )


async def kill(stage: Stage) -> str:
    held, moved, seconds = await _lose(stage, "alpha", signal.SIGKILL)
    return (
        f"alpha was killed. After {seconds:.1f} s its {len(held)} sessions are active at higher "
        f"epochs: {_spread(moved)}."
    )


async def pause(stage: Stage) -> str:
    held, moved, seconds = await _lose(stage, "bravo", signal.SIGSTOP)
    stage.replicas["bravo"].send(signal.SIGCONT)
    refusals = [await stage.probe(session) for session in held]
    expect(all(r["sdk"] and r["runtime"] for r in refusals), "every stale session to be refused")
    return (
        f"bravo was paused for {seconds:.1f} s and its {len(held)} sessions moved: "
        f"{_spread(moved)}. Thawed, it tried them all.\n"
        f"Its own SDK refused: {refusals[0]['sdk']}.\n"
        f"The runtime refused: {refusals[0]['runtime']}."
    )


async def revoke(stage: Stage) -> str:
    before = await stage.working("box-3")
    expect((await stage.probe(before))["sdk"] is None, "box-3 to be usable before its revocation")
    began = time.monotonic()
    await stage.authority.revoke("box-3", generation=before.generation or "")
    stopped = await stage.authority.wait_for("box-3", Phase.STOPPED)
    seconds = time.monotonic() - began
    expect((await stage.probe(before))["sdk"], f"{before.owner} to have lost box-3")
    reason = None
    try:
        await stage.authority.resume("box-3")
    except Refused as refusal:
        reason = refusal.reason
    expect(reason == Reason.GENERATION_RETIRED, "a revoked generation not to resume")
    return (
        f"box-3 was {stopped.reason}, and {before.owner} let go within {seconds * 1000:.0f} ms. "
        f"Resuming it is refused: {reason}."
    )


async def audit(stage: Stage) -> str:
    async with connect(stage.config) as connection:
        chain = await replay(connection)

        async def equal() -> list[SandboxStatus] | None:
            await replay(connection, chain)
            replayed = [sandbox_status(row) for _, row in sorted(chain.state.sandboxes.items())]
            return replayed if replayed == await stage.authority.sandboxes() else None

        statuses = await until(equal, "the replayed log to equal Redis")
    for sandbox, runtime in stage.runtimes.items():
        epochs = [epoch for epoch, _, _ in runtime.writes]
        owners = {(epoch, replica) for epoch, replica, _ in runtime.writes}
        expect(epochs == sorted(epochs), f"{sandbox}'s epochs never to fall")
        expect(len(owners) == len(set(epochs)), f"one owner for each of {sandbox}'s epochs")
    writes = sum(len(runtime.writes) for runtime in stage.runtimes.values())
    return (
        f"Replaying {chain.end.seq} signed batches from the root key gives the {len(statuses)} "
        f"statuses that Redis holds. In {writes} writes, no runtime saw an epoch fall or shared."
    )


SCENES: dict[str, Callable[[Stage], Awaitable[str]]] = {
    "start": start,
    "admit": admit,
    "resume": suspend_and_resume,
    "revise": revise,
    "kill": kill,
    "pause": pause,
    "revoke": revoke,
    "replay": audit,
}


async def _admit(stage: Stage, sandbox: str) -> SandboxStatus:
    key = stage.runtimes.add(sandbox, stage.config.root)
    await stage.authority.admit(sandbox, runtime_key=key, policy=OPEN_POLICY.encode())
    return await stage.working(sandbox)


async def _lose(
    stage: Stage, replica: str, how: signal.Signals
) -> tuple[list[SandboxStatus], list[SandboxStatus], float]:
    statuses = [await stage.working(sandbox) for sandbox in stage.runtimes]
    held = [status for status in statuses if status.owner == replica]
    expect(held, f"{replica} to hold sessions")
    began = time.monotonic()
    stage.replicas[replica].send(how)
    moved = [await stage.working(status.id, status.epoch) for status in held]
    expect(all(status.owner != replica for status in moved), f"the sessions to leave {replica}")
    return held, moved, time.monotonic() - began


def _spread(statuses: list[SandboxStatus]) -> str:
    owners = Counter(status.owner or "" for status in statuses)
    return ", ".join(f"{count} on {owner}" for owner, count in sorted(owners.items()))
