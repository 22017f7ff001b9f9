"""The named scenarios. Each gives one episode after another: the faults to hold together."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from random import Random
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from coordinator.chaos.real.lab import Direction, Injection, Lab

REPLICAS = ("replica-1", "replica-2", "replica-3")
CLIENT = "client"

Episodes = Iterator[list["Injection"]]


class Scenario(NamedTuple):
    about: str
    episodes: Callable[["Lab", Random], Episodes]
    seamless: bool = False
    """At the default timings, no session may be interrupted."""
    needs: Literal["", "three brokers", "sentinel", "both"] = ""
    holds: str = ""
    """What no other episode may touch at the same time."""
    once: bool = False
    """One episode lasts for the whole run."""


def _party(role: str, lab: "Lab", random: Random) -> str:
    return (
        lab.leader() if role == "worker" else random.choice(REPLICAS) if role == "replica" else role
    )


def _links(role: str, *servers: Literal["kafka", "redis"]) -> Callable[["Lab", Random], Episodes]:
    def episodes(lab: "Lab", random: Random) -> Episodes:
        directions: list[Direction] = ["up", "down", "both"]
        variants = list(product(["cut", "blackhole", "delay"], directions))
        while True:
            for kind, direction in random.sample(variants, len(variants)):
                party, delay = _party(role, lab, random), random.choice([0.2, 1.0, 3.0])
                inject = (
                    partial(lab.delay, seconds=delay) if kind == "delay" else getattr(lab, kind)
                )
                yield [inject(party, server, direction=direction) for server in servers]

    return episodes


def _processes(kind: str, *roles: str) -> Callable[["Lab", Random], Episodes]:
    def episodes(lab: "Lab", random: Random) -> Episodes:
        while True:
            yield [getattr(lab, kind)(_party(role, lab, random)) for role in roles]

    return episodes


def _servers(fault: str, **options: bool) -> Callable[["Lab", Random], Episodes]:
    def episodes(lab: "Lab", random: Random) -> Episodes:
        while True:
            yield [getattr(lab, fault)(**options)]

    return episodes


def _link_scenario(role: str, server: Literal["kafka", "redis"]) -> Scenario:
    whose = "the leading worker's" if role == "worker" else f"a {role}'s"
    about = f"Cut, black-hole and delay {whose} link to {server.title()}, each way and both"
    return Scenario(about, _links(role, server), seamless=server == "redis" or role == CLIENT)


SCENARIOS = {
    **{
        f"{role}-{server}": _link_scenario(role, server)  # type: ignore[arg-type]
        for role, server in product(["replica", "worker", CLIENT], ["kafka", "redis"])
    },
    "replica-partition": Scenario(
        "The same, to both of a replica's links at once", _links("replica", "kafka", "redis")
    ),
    "kill-replica": Scenario("Kill a replica", _processes("kill", "replica"), holds="processes"),
    "pause-replica": Scenario("Pause a replica", _processes("pause", "replica"), holds="processes"),
    "kill-worker": Scenario(
        "Kill the leading worker", _processes("kill", "worker"), True, holds="processes"
    ),
    "pause-worker": Scenario(
        "Pause the leading worker", _processes("pause", "worker"), True, holds="processes"
    ),
    "kill-both": Scenario(
        "Kill the leading worker and a replica together",
        _processes("kill", "worker", "replica"),
        holds="processes",
    ),
    "redis-flush": Scenario("Flush Redis", _servers("flush_redis"), True, holds="redis"),
    "redis-rollback": Scenario(
        "Restore an old dump of Redis", _servers("roll_back_redis"), True, holds="redis"
    ),
    "redis-failover": Scenario(
        "Have Sentinel promote a replica that missed writes",
        _servers("fail_over_redis"),
        *(True, "sentinel", "redis"),
    ),
    "redis-outage": Scenario(
        "Kill all of Redis, for the whole run", _servers("stop_redis"), True, "", "redis", once=True
    ),
    "kill-broker": Scenario(
        "Kill the broker that leads the log, one of three",
        _servers("kill_log_leader"),
        *(True, "three brokers", "kafka"),
    ),
    "isolate-broker": Scenario(
        "Cut the broker that leads the log off from the other two",
        _servers("isolate_log_leader"),
        *(True, "three brokers", "kafka"),
    ),
    "blackhole-broker": Scenario(
        "Cut that broker off from its clients too",
        _servers("isolate_log_leader", from_clients=True),
        *(True, "three brokers", "kafka"),
    ),
    "kafka-outage": Scenario("Kill all of Kafka", _servers("stop_kafka"), holds="kafka"),
}
MIXED = "mixed"
ABOUT_MIXED = "Draw from all of these, two at a time, while an operator drains and evicts"
