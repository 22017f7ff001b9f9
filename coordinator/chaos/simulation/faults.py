"""The faults of a simulation. Each lasts for a `with` block, and records what it did."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from coordinator.chaos.checker.history import Fault
from coordinator.chaos.forgeries import forge
from coordinator.chaos.simulation.cluster import SimCluster
from coordinator.chaos.simulation.network import Direction, NetworkFault
from coordinator.chaos.simulation.node import SimNode
from coordinator.clock import Timer
from coordinator.protocol.directives import Notice
from coordinator.testing.store import MemoryStore
from coordinator.transport.ports import WORKER_TOPICS, Message, Topic
from coordinator.transport.push_link import MESSAGES_PER_TURN

Block = Iterator[None]


class FaultKind(NamedTuple):
    inject: Callable[[SimCluster, Fault], AbstractContextManager[None]]
    weight: int
    min_leases: float
    """The shortest duration, since some faults test nothing unless they outlast a lease."""


FAULTS: dict[str, FaultKind] = {}
PUSHES_REPEATED = 12
HOUR_MS = 3_600_000
_WAYS: list[list[Direction]] = [["up"], ["down"], ["up", "down"]]
_LANES = (Topic.COMMANDS, Topic.REVOCATIONS, Topic.REPORTS)


def _fault(
    weight: int, min_leases: float = 0
) -> Callable[[Callable[[SimCluster, Fault], Block]], None]:
    def register(function: Callable[[SimCluster, Fault], Block]) -> None:
        name = function.__name__.replace("_", " ")
        FAULTS[name] = FaultKind(contextmanager(function), weight, min_leases)

    return register


def _victim(cluster: SimCluster, fault: Fault, *nodes: SimNode) -> SimNode:
    """Choose a live process, with extra weight on the leader."""
    leaders = [node for node, runner in cluster.workers.items() if runner.role == "leader"]
    alive = [node for node in (*nodes, *{*leaders} & {*nodes}) if not node.process.dead]
    node = cluster.random.choice(sorted(alive, key=lambda x: x.process.name) or [cluster.client])
    fault.target = node.process.name
    return node


def _anyone(cluster: SimCluster, fault: Fault) -> SimNode:
    return _victim(cluster, fault, cluster.client, *cluster.workers, *cluster.replicas)


def _with_faults(cluster: SimCluster, fault: Fault, *faults: NetworkFault) -> Block:
    cluster.network.faults += faults
    try:
        yield
    finally:
        for net_fault in faults:
            cluster.network.faults.remove(net_fault)
        if hits := sum(net_fault.hits for net_fault in faults):
            fault.proof = f"it met {hits} messages"


def _random_route(cluster: SimCluster, fault: Fault) -> NetworkFault:
    random, net_fault = cluster.random, NetworkFault(_anyone(cluster, fault).process)
    net_fault.servers = random.choice([{"kafka"}, {"kafka"}, {"redis"}, {"kafka", "redis"}])
    net_fault.directions = frozenset(random.choice(_WAYS))
    if net_fault.servers == {"kafka"} and random.random() < 0.5:
        net_fault.topics = frozenset(random.sample(WORKER_TOPICS, 3))
    parts = (sorted(some) for some in (net_fault.servers, net_fault.topics, net_fault.directions))
    fault.target += "".join(f", {' '.join(part)}" for part in parts if part)
    return net_fault


@_fault(5)
def partition(cluster: SimCluster, fault: Fault) -> Block:
    net_fault = _random_route(cluster, fault)
    net_fault.loss, net_fault.refuses = 1.0, cluster.random.random() < 0.3
    return _with_faults(cluster, fault, net_fault)


@_fault(3)
def isolation(cluster: SimCluster, fault: Fault) -> Block:
    process, servers = _anyone(cluster, fault).process, {"kafka", "redis"}
    return _with_faults(cluster, fault, NetworkFault(process, servers, loss=1.0))


@_fault(4)
def delay(cluster: SimCluster, fault: Fault) -> Block:
    """Delay and reorder messages. Beyond a timeout, requests land after their sender gave up."""
    net_fault = _random_route(cluster, fault)
    longest_s = cluster.random.choice([0.1, 0.5, 1.5]) * cluster.history.lease_s
    net_fault.delay_s, net_fault.jitter_s = cluster.random.uniform(0, longest_s / 2), longest_s
    return _with_faults(cluster, fault, net_fault)


@_fault(3)
def loss_and_duplication(cluster: SimCluster, fault: Fault) -> Block:
    net_fault = _random_route(cluster, fault)
    net_fault.loss, net_fault.repeats, net_fault.jitter_s = cluster.random.uniform(0, 0.4), 0.5, 0.5
    net_fault.repeat_within_s = cluster.random.choice([0.01, 1, cluster.history.lease_s])
    return _with_faults(cluster, fault, net_fault)


@_fault(2, min_leases=2)
def fading_link(cluster: SimCluster, fault: Fault) -> Block:
    """Delay a replica's notices and then drop its reports, so that its last lease is stale."""
    process = _victim(cluster, fault, *cluster.replicas).process
    late_s = cluster.history.lease_s / 4
    slow = NetworkFault(process, {"kafka"}, directions={"down"}, delay_s=late_s)
    mute = NetworkFault(process, {"kafka"}, directions={"up"})
    cluster.loop.call_later(2 * late_s, setattr, mute, "loss", 1.0)
    return _with_faults(cluster, fault, slow, mute, NetworkFault(process, {"redis"}, loss=1.0))


@_fault(2)
def slow_runtime(cluster: SimCluster, fault: Fault) -> Block:
    process = _victim(cluster, fault, *cluster.replicas).process
    jitter_s = cluster.random.choice([1, 4, 20])
    return _with_faults(cluster, fault, NetworkFault(process, {"runtime"}, jitter_s=jitter_s))


@_fault(3)
def stale_writes(cluster: SimCluster, fault: Fault) -> Block:
    """Deliver copies of what replicas sent to runtimes, long after their `check()`."""
    fault.target, late_s = "runtimes", cluster.history.lease_s
    net_fault = NetworkFault(servers={"runtime"}, repeats=0.5, repeat_within_s=late_s)
    return _with_faults(cluster, fault, net_fault)


@_fault(1)
def kafka_outage(cluster: SimCluster, fault: Fault) -> Block:
    fault.target = "kafka"
    return _with_faults(cluster, fault, NetworkFault(servers={"kafka"}, loss=1.0))


@_fault(1, min_leases=4)
def pool_outage(cluster: SimCluster, fault: Fault) -> Block:
    fault.target, fault.proof = "replicas", "every replica was stopped"
    with cluster.without_replicas():
        yield


@_fault(1)
def redis_outage(cluster: SimCluster, fault: Fault) -> Block:
    fault.target = "redis"
    return _with_faults(cluster, fault, NetworkFault(servers={"redis"}, refuses=True))


@_fault(3, min_leases=2)
def lost_notices(cluster: SimCluster, fault: Fault) -> Block:
    node, which = _victim(cluster, fault, *cluster.replicas), cluster.random.random()

    def loses(notice: Notice) -> bool:
        lost = bool(notice.directives if which < 0.7 else notice.lease)
        if lost:
            fault.proof = "directives were dropped" if notice.directives else "leases were dropped"
        return lost

    node.loses = loses
    try:
        yield
    finally:
        node.loses = None


@_fault(4)
def crash(cluster: SimCluster, fault: Fault) -> Block:
    node = _victim(cluster, fault, *cluster.workers, *cluster.replicas)

    def trigger() -> None:
        fault.proof, fault.began = "it died between two effects", cluster.clock.now()
        fault.ended = fault.began
        cluster.kill(node)

    node.process.countdown = (
        (cluster.random.randrange(16), trigger) if node is not cluster.client else None
    )
    try:
        yield
    finally:
        node.process.countdown = None


@_fault(4)
def pause(cluster: SimCluster, fault: Fault) -> Block:
    process = _victim(cluster, fault, *cluster.workers, *cluster.replicas).process

    def trigger() -> None:
        fault.proof, fault.began = "it stopped between two effects", cluster.clock.now()
        process.pause()

    process.countdown = (cluster.random.randrange(8), trigger)
    try:
        yield
    finally:
        process.countdown = None
        if fault.proof:
            process.resume()


@_fault(1)
def clean_stop(cluster: SimCluster, fault: Fault) -> Block:
    node = _victim(cluster, fault, *cluster.workers, *cluster.replicas)
    if runner := cluster.workers.get(node):
        runner.control.stop()
        cluster.loop.call_later(cluster.random.uniform(0, 5), node.process.terminate)
    elif node in cluster.replicas and cluster.random.random() < 0.7:
        cluster.drain(node)
    else:
        node.process.terminate()
    fault.proof, fault.ended = "it was told to stop", fault.began
    yield


@_fault(2)
def rebalance(cluster: SimCluster, fault: Fault) -> Block:
    """Have the consumer group assign the cell to any of the workers, or to none."""
    for runner in cluster.workers.values():
        runner.control.assign(cluster.random.random() < 0.6)
    fault.target, fault.proof, fault.ended = "workers", "the cell was reassigned", fault.began
    yield


@_fault(3)
def clock_jump(cluster: SimCluster, fault: Fault) -> Block:
    random, clock = cluster.random, _anyone(cluster, fault).process.clock
    if random.random() < 0.4:
        servers = [("runtimes", cluster.runtime_clock), ("kafka", cluster.network.clock)]
        fault.target, clock = random.choice(servers)
    # Two clocks with the same error would outvote the third, so only one is ever far out.
    first = all(other is fault or other.kind != fault.kind for other in cluster.history.faults)
    error_ms = random.choice([-1, 1]) * (HOUR_MS if first and random.random() < 0.7 else 15_000)
    fault.proof = f"its wall clock moved by {error_ms // 1000} s"
    clock.wall_error_ms += error_ms
    try:
        yield
    finally:
        clock.wall_error_ms -= error_ms


@_fault(3)
def redis_rollback(cluster: SimCluster, fault: Fault) -> Block:
    network, draw = cluster.network, cluster.random.random()
    older = copy.deepcopy(network.store)
    try:
        yield
    finally:
        fault.target, fault.began = "redis", cluster.clock.now()
        if draw < 0.6:
            network.store, fault.proof = older, "an old dump was restored"
        elif draw < 0.8:
            network.store, fault.proof = MemoryStore(), "it was flushed"
        elif network.store.sandboxes:
            fault.proof = f"the rows of {network.store.sandboxes.popitem()[0]} were evicted"


@_fault(1)
def runtime_restart(cluster: SimCluster, fault: Fault) -> Block:
    runs = list(cluster.runtimes.fences)[-8:]
    if runs:
        sandbox, generation = cluster.random.choice(runs)
        cluster.runtimes.boot(sandbox, generation)
        fault.target, fault.proof, fault.ended = str(sandbox), "it forgot its epoch", fault.began
    yield


@_fault(2)
def replay(cluster: SimCluster, fault: Fault) -> Block:
    """Copy old records to their own topic or to the log, as anyone who can write to Kafka can."""
    random, network = cluster.random, cluster.network
    held = [(at, r) for at, some in network.topics.items() for r in some.records]
    for (topic, number), record in random.sample(held, min(len(held), 20)):
        if topic is not Topic.SNAPSHOTS:
            at = (Topic.LOG, 0) if random.random() < 0.1 else (topic, number)
            network.append(Message(*at, record.value, record.key))
    fault.target, fault.proof, fault.ended = "kafka", "old records were sent again", fault.began
    yield


@_fault(2)
def lost_pushes(cluster: SimCluster, fault: Fault) -> Block:
    """Drop, delay and reorder pushed messages, while their connections seem well."""
    random = cluster.random
    net_fault = NetworkFault(servers={"pushes"}, directions={random.choice(_WAYS)[0]})
    net_fault.loss, net_fault.jitter_s = random.choice([0, 0.3, 1]), random.choice([0.05, 2, 20])
    fault.target = "redis"
    return _with_faults(cluster, fault, net_fault)


def _pushing_again(
    cluster: SimCluster, fault: Fault, change: Callable[[bytes], bytes], copies: int = 1
) -> Block:
    """Keep sending recent pushes, mostly to their own channel, and at times elsewhere."""
    random, network, sent = cluster.random, cluster.network, 0
    timer: Timer

    def send_some() -> None:
        nonlocal timer, sent
        recent = network.pushed[-60:]
        for channel, data in random.sample(recent, min(len(recent), PUSHES_REPEATED)):
            if (draw := random.random()) < 0.05:
                network.append(Message(random.choice(_LANES), 0, data))
            to = random.choice(recent)[0] if draw > 0.9 else channel
            sent += copies * network.push(to, change(data), copies)
        timer = cluster.clock.call_later(random.uniform(0, 3), send_some)

    fault.target, timer = "redis", cluster.clock.call_later(0, send_some)
    try:
        yield
    finally:
        timer.cancel()
        fault.proof = f"{sent} messages were pushed" if sent else None


@_fault(2)
def replayed_pushes(cluster: SimCluster, fault: Fault) -> Block:
    return _pushing_again(cluster, fault, lambda data: data)


@_fault(2)
def forged_pushes(cluster: SimCluster, fault: Fault) -> Block:
    return _pushing_again(cluster, fault, lambda data: forge(data, cluster.random))


@_fault(1)
def flood_of_pushes(cluster: SimCluster, fault: Fault) -> Block:
    def either(data: bytes) -> bytes:
        return cluster.random.choice([data, forge(data, cluster.random)])

    return _pushing_again(cluster, fault, either, copies=MESSAGES_PER_TURN + 1)


@_fault(1)
def lane_trimmed(cluster: SimCluster, fault: Fault) -> Block:
    lane = cluster.random.choice(_LANES)
    partition = cluster.network.topics[lane, 0]
    cluster.network.append(Message(lane, 0, b"never read"))
    partition.trim(partition.end)
    fault.target, fault.proof, fault.ended = lane.value, "unread records were dropped", fault.began
    yield
