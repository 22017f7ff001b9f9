"""One seed: set up, inject faults under load, heal, and demand recovery."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from random import Random

from coordinator.chaos.checker.history import Fault, History
from coordinator.chaos.final_state import await_recovery, read_final_state
from coordinator.chaos.simulation.cluster import SimCluster
from coordinator.chaos.simulation.faults import FAULTS
from coordinator.chaos.simulation.loop import Stuck, VirtualLoop
from coordinator.chaos.simulation.node import SimNode
from coordinator.tasks import background
from coordinator.transport.ports import LEADER

Nemesis = Callable[[SimCluster, float], Awaitable[None]]
"""Injects faults until the given deadline."""

FAULT_LEASES = 4
FINAL_FAULT_SHARE = 0.35
"""The share of the seeds that end with one more fault."""
POOL_OUTAGE_S, KAFKA_OUTAGE_S = 45, 60
SLOW_DRAIN_LEASES = 1.2
BUSY, BYSTANDERS = 5, 1
"""How many sandboxes the workload changes, and how many it leaves running untouched."""
_STATE_OF_LOG_EVENT = {
    "snapshot_loaded": "cold start from a snapshot",
    "redis_repair": "repair of Redis",
    "term_lost": "deposed leader",
    "term_handed_over": "clean handover",
    "leader_resigning": "resignation of a deaf leader",
    "replica_rejoining": "expired replica that joined afresh",
}


def simulate(seed: int, nemesis: Nemesis | None = None) -> tuple[History, Counter[str]]:
    """Run one seed. Return its history, and counts of the rare states that it reached."""
    random, loop = Random(seed), VirtualLoop()
    cluster = SimCluster(loop, random, delegates=seed % 10 == 5)
    history, counts = cluster.history, cluster.network.counts
    with _capturing_logs(history, counts):
        try:
            loop.run(_run(cluster, nemesis or _nemesis))
        except Stuck as error:
            history.failures.append(str(error))
    history.failures += loop.failures
    counts["push to the leader"] += sum(to == LEADER for to, _ in cluster.network.pushed)
    history.log = history.log or cluster.network.log
    counts["stale write that a fence refused"] += cluster.runtimes.stale_writes
    return history, counts


async def _run(cluster: SimCluster, nemesis: Nemesis) -> None:
    random, history, clock = cluster.random, cluster.history, cluster.clock
    workers = [cluster.run_worker() for _ in range(random.choice([1, 2, 2, 2, 3]))]
    async with background(*workers, cluster.run_consumer_group()), cluster.clients.open():
        grace_ms = cluster.timing.lease_ms if random.random() < 0.1 else 0
        rate = 1 if random.random() < 0.3 else None
        await cluster.tenants.declare(cluster.connection, cluster.keys.operator, grace_ms, rate)
        replicas = [cluster.run_replica() for _ in range(random.choice([2, 2, 3]))]
        routers = [cluster.run_router()] if random.random() < 0.25 else []
        async with background(*replicas, *routers, cluster.poll_sessions()):
            await cluster.workload.populate(BUSY, BYSTANDERS)
            await clock.sleep(1)
            history.began = clock.now()
            cluster.longest_downtime_s = history.lease_s
            workload = cluster.workload.run(disruptive=True, may_delete_a_workspace=True)
            # A replay matters most for a push that was refused for its rate, and those are rare.
            longest_s = (FAULT_LEASES + 1) * history.lease_s
            replays = [_inject(cluster, "replayed pushes", longest_s)] if rate else []
            async with background(workload, _finalize_during_faults(cluster), *replays):
                await clock.sleep(random.uniform(0, history.lease_s / 2))
                await nemesis(cluster, clock.now() + FAULT_LEASES * history.lease_s)
            cluster.longest_downtime_s = 1.0
            await clock.sleep(max(cluster.network.quiet_at, cluster.all_up_at) - clock.now())
            if (
                await await_recovery(cluster.clients, cluster.recorder.poll)
                and random.random() < FINAL_FAULT_SHARE
            ):
                await _final_fault(cluster)
            # Copies, since shutting down closes the periods of ownership and may add to the log.
            history.spans, history.log = [*map(replace, history.spans)], list(cluster.network.log)
    await cluster.shut_down()


async def _finalize_during_faults(cluster: SimCluster) -> None:
    """Raise the level at a random moment, which in some runs comes too late."""
    clock, lease_s = cluster.clock, cluster.history.lease_s
    await clock.sleep(cluster.random.uniform(0, 1.5 * FAULT_LEASES * lease_s))
    while (await cluster.clients.operate("finalize_upgrade")).outcome != "ok":
        await clock.sleep(1)


async def _final_fault(cluster: SimCluster) -> None:
    """Inject one more fault, with the workload stopped. Every running sandbox must recover."""
    history, running = cluster.history, [span for span in cluster.history.spans if not span.closed]
    owners = [x for x in cluster.replicas if x.process.name in {s.replica_name for s in running}]
    if not owners:
        return
    history.survivors, draw = [span.sandbox for span in running], cluster.random.random()
    if draw < 0.15:
        await _inject(cluster, "kafka outage", KAFKA_OUTAGE_S)
    elif draw < 0.4:
        if history.recovery_limited:  # the outage outlasts the limit, so they may be stopped
            history.survivors = []
        async with asyncio.TaskGroup() as group:
            group.create_task(_inject(cluster, "pool outage", POOL_OUTAGE_S))
            await cluster.clock.sleep(POOL_OUTAGE_S - 1)
            history.without_replicas = await read_final_state(cluster.clients)
    elif draw < 0.8:
        _kill_an_owner(cluster, cluster.random.choice(owners))
    else:
        await _deploy(cluster)
    await await_recovery(cluster.clients, cluster.recorder.poll)
    del history.recoveries_s[1:]


async def _deploy(cluster: SimCluster) -> None:
    """Stop each replica and start another, one at a time, and then let the sessions spread.

    In half of the deploys the pool also grows, and then a busy session delays each drain.
    """
    clock, history = cluster.clock, cluster.history
    await cluster.clients.operate("finalize_upgrade")
    await clock.sleep(history.lease_s)
    (first, *rest), began = cluster.replicas, clock.now()
    await _replace(cluster, first, 1 + len(rest), busy_s=0)
    added = [cluster.run_replica()] if cluster.random.random() < 0.5 else []
    busy_s = SLOW_DRAIN_LEASES * history.lease_s if added else 0
    async with background(*added):
        for node in rest:
            await _replace(cluster, node, 1 + len(rest) + len(added), busy_s)
        history.deploys.append((began + 1, clock.now()))
        await clock.sleep(history.lease_s)


async def _replace(cluster: SimCluster, node: SimNode, pool_size: int, busy_s: float) -> None:
    """Drain a replica while one of its sessions is busy, and wait until the pool is full again."""
    clock, replicas = cluster.clock, cluster.replicas
    fault = Fault("deploy", node.process.name, clock.now(), proof="it was replaced")
    cluster.history.faults.append(fault)
    if node in replicas:
        cluster.drain(node)
        if busy_s and (session := cluster.recorder.one_served_by(node.process.name)):
            with session.busy():
                await clock.sleep(busy_s)
    while node in replicas or sum(replica.ready for replica in replicas.values()) < pool_size:
        await clock.sleep(0.5)
    fault.ended = clock.now()


def _kill_an_owner(cluster: SimCluster, owner: SimNode) -> None:
    victims, now, has_parent = [owner], cluster.clock.now(), cluster.random.random() < 0.4
    if cluster.random.random() < 0.5:
        victims += [node for node, runner in cluster.workers.items() if runner.role == "leader"]
    for node in victims:
        cluster.history.faults.append(
            Fault("crash", node.process.name, now, now, "it died, after the other faults")
        )
        cluster.kill(node, has_parent)
    if has_parent:
        cluster.history.seen_dead.append(owner.process.name)


async def _nemesis(cluster: SimCluster, end: float) -> None:
    """Inject faults until `end`. Each seed draws its own kinds of fault, and its own rate."""
    random, lease_s = cluster.random, cluster.history.lease_s
    weights = [kind.weight for kind in FAULTS.values()]
    kinds = random.choices(list(FAULTS), weights, k=random.randint(2, 12))
    every_s = lease_s * random.choice([0.25, 0.5, 1])
    async with asyncio.TaskGroup() as group:
        while (left_s := end - cluster.clock.now()) > 0:
            lasts_s = lease_s * random.choice([0.3, 1, 2.5]) * random.uniform(0.3, 1.3)
            kind = random.choice(kinds)
            lasts_s = max(lasts_s, FAULTS[kind].min_leases * lease_s)
            group.create_task(_inject(cluster, kind, min(lasts_s, left_s)))
            await cluster.clock.sleep(min(random.expovariate(1 / every_s), left_s))


async def _inject(cluster: SimCluster, kind: str, seconds: float) -> None:
    fault = Fault(kind, "", cluster.clock.now())
    cluster.history.faults.append(fault)
    try:
        with FAULTS[kind].inject(cluster, fault):
            await cluster.clock.sleep(seconds)
    finally:
        fault.ended = fault.ended or cluster.clock.now()


@contextmanager
def _capturing_logs(history: History, counts: Counter[str]) -> Iterator[None]:
    """Count the rare states that processes log, and treat any logged error as a failure."""

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.levelno >= logging.ERROR:
                cause = f": {record.exc_info[1]!r}" if record.exc_info else ""
                history.failures.append(record.getMessage() + cause)
            if state := _STATE_OF_LOG_EVENT.get(getattr(record, "event", "")):
                counts[state] += 1

    log = logging.getLogger("coordinator")
    before = log.level, log.propagate
    log.addHandler(listener := Listener())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(listener)
        log.setLevel(before[0])
        log.propagate = before[1]
