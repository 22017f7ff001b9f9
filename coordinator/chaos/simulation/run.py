"""One seed: set up, inject faults under load, heal, and demand recovery."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from random import Random

from coordinator.chaos.checker.history import Fault, History
from coordinator.chaos.ending import await_ending, look
from coordinator.chaos.simulation.faults import FAULTS
from coordinator.chaos.simulation.link import Link
from coordinator.chaos.simulation.loop import Stuck, VirtualLoop
from coordinator.chaos.simulation.world import World
from coordinator.tasks import background

Storm = Callable[[World, float], Awaitable[None]]
"""Injects faults until a time."""

STORM_LEASES = 4
FINALES = 0.3
"""The share of the seeds that have one."""
POOL_OUTAGE_S, KAFKA_OUTAGE_S = 45, 60
BUSY, BYSTANDERS = 5, 1
_SAID = {
    "started from the snapshot": "cold start from a snapshot",
    "repairing it": "repair of Redis",
    "is over; standing by": "deposed leader",
    "handed over term": "clean handover",
    "cannot read its lanes": "resignation of a deaf leader",
    "has expired; joining as": "expired replica that joined afresh",
}


def simulate(seed: int, storm: Storm | None = None) -> tuple[History, Counter[str]]:
    """The history, and the notable things that happened outside it."""
    random, loop = Random(seed), VirtualLoop()
    world = World(loop, random)
    history, met = world.history, world.network.met
    with _listening(history, met):
        try:
            loop.run(_live(world, storm or _storm))
        except Stuck as error:
            history.failures.append(str(error))
    history.failures += loop.failures
    history.log = history.log or world.network.log
    met["stale write that a fence refused"] += world.runtimes.stale_writes
    return history, met


async def _live(world: World, storm: Storm) -> None:
    random, history, clock = world.random, world.history, world.clock
    workers = [world.keep_a_worker() for _ in range(random.choice([1, 2, 2, 2, 3]))]
    async with background(*workers, world.keep_the_group()), world.clients.open():
        grace_ms = world.timing.lease_ms if random.random() < 0.1 else 0
        await world.cast.declare(world.connection, world.keys.operator, grace_ms)
        replicas = [world.keep_a_replica() for _ in range(random.choice([2, 2, 3]))]
        async with background(*replicas, world.keep_watch()):
            await world.workload.populate(BUSY, BYSTANDERS)
            await clock.sleep(1)
            history.began = clock.now()
            world.longest_downtime_s = history.lease_s
            async with background(world.workload.run(disruptive=True, may_delete_a_workspace=True)):
                await clock.sleep(random.uniform(0, history.lease_s / 2))
                await storm(world, clock.now() + STORM_LEASES * history.lease_s)
            world.longest_downtime_s = 1.0
            await clock.sleep(max(world.network.quiet_at, world.all_up_at) - clock.now())
            if await await_ending(world.clients, world.watch.look) and random.random() < FINALES:
                await _finale(world)
            # Copies, since shutting down closes the spans and may add to the log.
            history.spans, history.log = [*map(replace, history.spans)], list(world.network.log)
    await world.shut_down()


async def _finale(world: World) -> None:
    """Inject one more fault with no commands, so that every running sandbox must come through."""
    history, running = world.history, [span for span in world.history.spans if not span.closed]
    owners = [x for x in world.replicas if x.process.name in {s.replica_name for s in running}]
    if not owners:
        return
    history.survivors, draw = [span.box for span in running], world.random.random()
    if draw < 0.2:
        await _inject(world, "kafka outage", KAFKA_OUTAGE_S)
    elif draw < 0.5:
        if history.recovery_limited:  # the outage outlasts the limit, so they may be stopped
            history.survivors = []
        async with asyncio.TaskGroup() as group:
            group.create_task(_inject(world, "pool outage", POOL_OUTAGE_S))
            await world.clock.sleep(POOL_OUTAGE_S - 1)
            history.without_replicas = await look(world.clients)
    else:
        _kill_an_owner(world, world.random.choice(owners))
    await await_ending(world.clients, world.watch.look)
    del history.recoveries_s[1:]


def _kill_an_owner(world: World, owner: Link) -> None:
    doomed, now = [owner], world.clock.now()
    if world.random.random() < 0.5:
        doomed += [link for link, runner in world.workers.items() if runner.role == "leader"]
    for link in doomed:
        world.history.faults.append(
            Fault("crash", link.process.name, now, now, "it died, after the storm")
        )
        world.kill(link)


async def _storm(world: World, end: float) -> None:
    """Each seed has its own weather: a few kinds of fault, more or less often."""
    random, lease_s = world.random, world.history.lease_s
    kinds = random.choices(
        list(FAULTS), [x.weight for x in FAULTS.values()], k=random.randint(2, 12)
    )
    every_s = lease_s * random.choice([0.25, 0.5, 1])
    async with asyncio.TaskGroup() as group:
        while (left_s := end - world.clock.now()) > 0:
            lasts_s = lease_s * random.choice([0.3, 1, 2.5]) * random.uniform(0.3, 1.3)
            kind = random.choice(kinds)
            lasts_s = max(lasts_s, FAULTS[kind].fewest_leases * lease_s)
            group.create_task(_inject(world, kind, min(lasts_s, left_s)))
            await world.clock.sleep(min(random.expovariate(1 / every_s), left_s))


async def _inject(world: World, kind: str, seconds: float) -> None:
    fault = Fault(kind, "", world.clock.now())
    world.history.faults.append(fault)
    with FAULTS[kind].inject(world, fault):
        await world.clock.sleep(seconds)
    fault.ended = fault.ended or world.clock.now()


@contextmanager
def _listening(history: History, met: Counter[str]) -> Iterator[None]:
    """The processes' own logs show rare states, and any error in them is a failure."""

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.levelno >= logging.ERROR:
                cause = f": {record.exc_info[1]!r}" if record.exc_info else ""
                history.failures.append(record.getMessage() + cause)
            met.update(state for words, state in _SAID.items() if words in record.msg)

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
