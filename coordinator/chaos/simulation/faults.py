"""The faults of a simulation. Each lasts for its block, and says what it did."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from coordinator.chaos.checker.history import Fault
from coordinator.chaos.simulation.link import Link
from coordinator.chaos.simulation.network import Direction, Trouble
from coordinator.chaos.simulation.world import World
from coordinator.protocol.directives import Notice
from coordinator.testing.store import Store
from coordinator.transport.ports import Message, Topic

Block = Iterator[None]


class Kind(NamedTuple):
    inject: Callable[[World, Fault], AbstractContextManager[None]]
    weight: int
    fewest_leases: float
    """Some test nothing unless they outlast a lease."""


FAULTS: dict[str, Kind] = {}
HOUR_MS = 3_600_000
_WAYS: list[list[Direction]] = [["up"], ["down"], ["up", "down"]]
_LANES = (Topic.COMMANDS, Topic.REVOCATIONS, Topic.REPORTS)
_TOPICS = [topic for topic in Topic if topic is not Topic.OCSF]


def _fault(
    weight: int, fewest_leases: float = 0
) -> Callable[[Callable[[World, Fault], Block]], None]:
    def register(function: Callable[[World, Fault], Block]) -> None:
        FAULTS[function.__name__.replace("_", " ")] = Kind(
            contextmanager(function), weight, fewest_leases
        )

    return register


def _victim(world: World, fault: Fault, *links: Link) -> Link:
    """The leader is chosen more often than its share."""
    leaders = [link for link, runner in world.workers.items() if runner.role == "leader"]
    alive = [link for link in (*links, *{*leaders} & {*links}) if not link.process.dead]
    link = world.random.choice(sorted(alive, key=lambda x: x.process.name) or [world.client])
    fault.target = link.process.name
    return link


def _anyone(world: World, fault: Fault) -> Link:
    return _victim(world, fault, world.client, *world.workers, *world.replicas)


def _troubled(world: World, fault: Fault, *troubles: Trouble) -> Block:
    world.network.troubles += troubles
    try:
        yield
    finally:
        for trouble in troubles:
            world.network.troubles.remove(trouble)
        if hits := sum(trouble.hits for trouble in troubles):
            fault.proof = f"it met {hits} messages"


def _route(world: World, fault: Fault) -> Trouble:
    random, trouble = world.random, Trouble(_anyone(world, fault).process)
    trouble.servers = frozenset(
        random.choice([["kafka"], ["kafka"], ["redis"], ["kafka", "redis"]])
    )
    trouble.directions = frozenset(random.choice(_WAYS))
    if trouble.servers == {"kafka"} and random.random() < 0.5:
        trouble.topics = frozenset(random.sample(_TOPICS, 3))
    parts = (sorted(some) for some in (trouble.servers, trouble.topics, trouble.directions))
    fault.target += "".join(f", {' '.join(part)}" for part in parts if part)
    return trouble


@_fault(5)
def partition(world: World, fault: Fault) -> Block:
    trouble = _route(world, fault)
    trouble.loss, trouble.refuses = 1.0, world.random.random() < 0.3
    return _troubled(world, fault, trouble)


@_fault(3)
def isolation(world: World, fault: Fault) -> Block:
    process, servers = _anyone(world, fault).process, frozenset(["kafka", "redis"])
    return _troubled(world, fault, Trouble(process, servers, loss=1.0))


@_fault(4)
def delay(world: World, fault: Fault) -> Block:
    """With jitter, which reorders. Beyond a timeout, requests land after their sender gave up."""
    trouble = _route(world, fault)
    longest_s = world.random.choice([0.1, 0.5, 1.5]) * world.history.lease_s
    trouble.delay_s, trouble.jitter_s = world.random.uniform(0, longest_s / 2), longest_s
    return _troubled(world, fault, trouble)


@_fault(3)
def loss_and_duplication(world: World, fault: Fault) -> Block:
    trouble = _route(world, fault)
    trouble.loss, trouble.repeats, trouble.jitter_s = world.random.uniform(0, 0.4), 0.5, 0.5
    trouble.repeat_within_s = world.random.choice([0.01, 1, world.history.lease_s])
    return _troubled(world, fault, trouble)


@_fault(2, fewest_leases=2)
def fading_link(world: World, fault: Fault) -> Block:
    """A replica hears late, and then cannot speak: its last lease is stale when it arrives."""
    process, late_s = _victim(world, fault, *world.replicas).process, world.history.lease_s / 4
    slow = Trouble(process, frozenset(["kafka"]), directions=frozenset(["down"]), delay_s=late_s)
    mute = Trouble(process, frozenset(["kafka"]), directions=frozenset(["up"]))
    world.loop.call_later(2 * late_s, setattr, mute, "loss", 1.0)
    return _troubled(world, fault, slow, mute, Trouble(process, frozenset(["redis"]), loss=1.0))


@_fault(2)
def slow_runtime(world: World, fault: Fault) -> Block:
    process = _victim(world, fault, *world.replicas).process
    jitter_s = world.random.choice([1, 4, 20])
    return _troubled(world, fault, Trouble(process, frozenset(["runtime"]), jitter_s=jitter_s))


@_fault(3)
def stale_writes(world: World, fault: Fault) -> Block:
    """Copies of what replicas sent to runtimes arrive long after their `check()`."""
    fault.target, late_s = "runtimes", world.history.lease_s
    trouble = Trouble(servers=frozenset(["runtime"]), repeats=0.5, repeat_within_s=late_s)
    return _troubled(world, fault, trouble)


@_fault(1)
def kafka_outage(world: World, fault: Fault) -> Block:
    fault.target = "kafka"
    return _troubled(world, fault, Trouble(servers=frozenset(["kafka"]), loss=1.0))


@_fault(1, fewest_leases=4)
def pool_outage(world: World, fault: Fault) -> Block:
    fault.target, fault.proof = "replicas", "every replica was stopped"
    with world.without_replicas():
        yield


@_fault(1)
def redis_outage(world: World, fault: Fault) -> Block:
    fault.target = "redis"
    return _troubled(world, fault, Trouble(servers=frozenset(["redis"]), refuses=True))


@_fault(3, fewest_leases=2)
def lost_notices(world: World, fault: Fault) -> Block:
    link, which = _victim(world, fault, *world.replicas), world.random.random()

    def loses(notice: Notice) -> bool:
        lost = bool(notice.directives if which < 0.7 else notice.lease)
        if lost:
            fault.proof = "directives were dropped" if notice.directives else "leases were dropped"
        return lost

    link.loses = loses
    try:
        yield
    finally:
        link.loses = None


@_fault(4)
def crash(world: World, fault: Fault) -> Block:
    link = _victim(world, fault, *world.workers, *world.replicas)

    def spring() -> None:
        fault.proof, fault.began = "it died between two effects", world.clock.now()
        fault.ended = fault.began
        world.kill(link)

    link.process.trap = (world.random.randrange(16), spring) if link is not world.client else None
    try:
        yield
    finally:
        link.process.trap = None


@_fault(4)
def pause(world: World, fault: Fault) -> Block:
    process = _victim(world, fault, *world.workers, *world.replicas).process

    def spring() -> None:
        fault.proof, fault.began = "it stopped between two effects", world.clock.now()
        process.pause()

    process.trap = (world.random.randrange(8), spring)
    try:
        yield
    finally:
        process.trap = None
        if fault.proof:
            process.resume()


@_fault(1)
def clean_stop(world: World, fault: Fault) -> Block:
    link = _victim(world, fault, *world.workers, *world.replicas)
    if runner := world.workers.get(link):
        runner.control.stop()
        world.loop.call_later(world.random.uniform(0, 5), link.process.terminate)
    elif link in world.replicas and world.random.random() < 0.7:
        world.drain(link)
    else:
        link.process.terminate()
    fault.proof, fault.ended = "it was told to stop", fault.began
    yield


@_fault(2)
def rebalance(world: World, fault: Fault) -> Block:
    """The group's hint may name any of the workers, or none."""
    for runner in world.workers.values():
        runner.control.assign(world.random.random() < 0.6)
    fault.target, fault.proof, fault.ended = "workers", "the cell was reassigned", fault.began
    yield


@_fault(3)
def clock_jump(world: World, fault: Fault) -> Block:
    random, clock = world.random, _anyone(world, fault).process.clock
    if random.random() < 0.4:
        servers = [("runtimes", world.runtime_clock), ("kafka", world.network.clock)]
        fault.target, clock = random.choice(servers)
    # Two clocks that are wrong alike would be right, so only one is ever far out.
    first = all(earlier is fault or earlier.kind != fault.kind for earlier in world.history.faults)
    error_ms = random.choice([-1, 1]) * (HOUR_MS if first and random.random() < 0.7 else 15_000)
    fault.proof = f"its wall clock moved by {error_ms // 1000} s"
    clock.wall_error_ms += error_ms
    try:
        yield
    finally:
        clock.wall_error_ms -= error_ms


@_fault(3)
def redis_rollback(world: World, fault: Fault) -> Block:
    network, draw = world.network, world.random.random()
    older = copy.deepcopy(network.store)
    try:
        yield
    finally:
        fault.target, fault.began = "redis", world.clock.now()
        if draw < 0.6:
            network.store, fault.proof = older, "an old dump was restored"
        elif draw < 0.8:
            network.store, fault.proof = Store(), "it was flushed"
        elif network.store.sandboxes:
            fault.proof = f"the rows of {network.store.sandboxes.popitem()[0]} were evicted"


@_fault(1)
def runtime_restart(world: World, fault: Fault) -> Block:
    runs = list(world.runtimes.fences)[-8:]
    if runs:
        box, generation = world.random.choice(runs)
        world.runtimes.boot(box, generation)
        fault.target, fault.proof, fault.ended = str(box), "it forgot its epoch", fault.began
    yield


@_fault(2)
def replay(world: World, fault: Fault) -> Block:
    """Anyone who can write to Kafka can copy old records, to their own topic or to the log."""
    random, network = world.random, world.network
    held = [(at, r) for at, some in network.topics.items() for r in some.records]
    for (topic, number), record in random.sample(held, min(len(held), 20)):
        if topic is not Topic.SNAPSHOTS:
            at = (Topic.LOG, 0) if random.random() < 0.1 else (topic, number)
            network.append(Message(*at, record.value, record.key))
    fault.target, fault.proof, fault.ended = "kafka", "old records were sent again", fault.began
    yield


@_fault(1)
def lane_trimmed(world: World, fault: Fault) -> Block:
    lane = world.random.choice(_LANES)
    partition = world.network.topics[lane, 0]
    world.network.append(Message(lane, 0, b"never read"))
    partition.trim(partition.end)
    fault.target, fault.proof, fault.ended = lane.value, "unread records were dropped", fault.began
    yield
