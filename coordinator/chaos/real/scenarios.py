"""The named scenarios. Each makes one episode at a time: the faults to hold together."""

from collections.abc import Callable
from functools import partial
from itertools import product
from random import Random
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from coordinator.chaos.real.lab import Direction, Injection, Lab

REPLICAS = ("replica-1", "replica-2", "replica-3")
CLIENT = "client"

Variants = list[tuple[str, "Direction"]]
"""The kinds and directions of link fault that a scenario has yet to use before it repeats one."""
Episode = Callable[["Lab", Random, Variants], list["Injection"]]
_SERVERS: tuple[Literal["kafka", "redis"], ...] = ("kafka", "redis")


class Scenario(NamedTuple):
    about: str
    episode: Episode
    seamless: bool = False
    """At the default timings, no session may be interrupted."""
    needs: Literal["", "three brokers", "sentinel", "both"] = ""
    locks: str = ""
    """What no other episode may touch at the same time."""
    once: bool = False
    """One episode lasts for the whole run."""


def _party(role: str, lab: "Lab", random: Random) -> str:
    return (
        lab.leader() if role == "worker" else random.choice(REPLICAS) if role == "replica" else role
    )


def _link_faults(role: str, *servers: Literal["kafka", "redis"]) -> Episode:
    def episode(lab: "Lab", random: Random, unused: Variants) -> list["Injection"]:
        directions: list[Direction] = ["up", "down", "both"]
        variants = list(product(["cut", "blackhole", "delay"], directions))
        unused += [] if unused else random.sample(variants, len(variants))
        kind, direction = unused.pop(0)
        party, delay = _party(role, lab, random), random.choice([0.2, 1.0, 3.0])
        inject = partial(lab.delay, seconds=delay) if kind == "delay" else getattr(lab, kind)
        return [inject(party, server, direction=direction) for server in servers]

    return episode


def _process_faults(kind: str, *roles: str) -> Episode:
    return lambda lab, random, _: [getattr(lab, kind)(_party(r, lab, random)) for r in roles]


def _server_fault(fault: str, **options: bool) -> Episode:
    return lambda lab, _random, _: [getattr(lab, fault)(**options)]


def _link_scenario(role: str, server: Literal["kafka", "redis"]) -> Scenario:
    whose = "the leading worker's" if role == "worker" else f"a {role}'s"
    about = f"Cut, black-hole and delay {whose} link to {server.title()}, each way and both"
    return Scenario(about, _link_faults(role, server), seamless=server == "redis" or role == CLIENT)


SCENARIOS = {
    **{
        f"{role}-{server}": _link_scenario(role, server)
        for role, server in product(["replica", "worker", CLIENT], _SERVERS)
    },
    "replica-partition": Scenario(
        "The same, to both of a replica's links at once", _link_faults("replica", "kafka", "redis")
    ),
    "kill-replica": Scenario(
        "Kill a replica", _process_faults("kill", "replica"), locks="processes"
    ),
    "pause-replica": Scenario(
        "Pause a replica", _process_faults("pause", "replica"), locks="processes"
    ),
    "kill-worker": Scenario(
        "Kill the leading worker", _process_faults("kill", "worker"), True, locks="processes"
    ),
    "pause-worker": Scenario(
        "Pause the leading worker", _process_faults("pause", "worker"), True, locks="processes"
    ),
    "kill-both": Scenario(
        "Kill the leading worker and a replica together",
        _process_faults("kill", "worker", "replica"),
        locks="processes",
    ),
    "redis-flush": Scenario("Flush Redis", _server_fault("flush_redis"), True, locks="redis"),
    "redis-rollback": Scenario(
        "Restore an old dump of Redis", _server_fault("roll_back_redis"), True, locks="redis"
    ),
    "redis-failover": Scenario(
        "Have Sentinel promote a replica that missed writes",
        _server_fault("fail_over_redis"),
        *(True, "sentinel", "redis"),
    ),
    "redis-outage": Scenario(
        "Kill all of Redis, for the whole run",
        _server_fault("stop_redis"),
        True,
        "",
        "redis",
        once=True,
    ),
    "kill-broker": Scenario(
        "Kill the broker that leads the log, one of three",
        _server_fault("kill_log_leader"),
        *(True, "three brokers", "kafka"),
    ),
    "isolate-broker": Scenario(
        "Cut the broker that leads the log off from the other two",
        _server_fault("isolate_log_leader"),
        *(True, "three brokers", "kafka"),
    ),
    "blackhole-broker": Scenario(
        "Cut that broker off from its clients too",
        _server_fault("isolate_log_leader", from_clients=True),
        *(True, "three brokers", "kafka"),
    ),
    "kafka-outage": Scenario("Kill all of Kafka", _server_fault("stop_kafka"), locks="kafka"),
}
MIXED = "mixed"
ABOUT_MIXED = "Draw from all of these, two at a time, while an operator drains and evicts"
