"""The named scenarios. Each makes one episode at a time: the faults to hold together."""

from collections.abc import Callable
from functools import partial
from itertools import product
from random import Random
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from coordinator.chaos.real.lab import Direction, Injection, Lab

REPLICAS = ("replica-1", "replica-2", "replica-3")
SIDECARS, PROGRAMS = ("sidecar-1", "sidecar-2"), ("supervisor-1", "supervisor-2")
CLIENT = "client"

Variants = list[tuple[str, "Direction"]]
"""The kinds and directions of link fault that a scenario has yet to use before it repeats one."""
Episode = Callable[["Lab", Random, Variants], list["Injection"]]
Needs = Literal["", "three brokers", "sentinel", "both"]
_SERVERS: tuple[Literal["kafka", "redis"], ...] = ("kafka", "redis")


class Scenario(NamedTuple):
    about: str
    episode: Episode
    seamless: bool = False
    """At the default timings, no session may be interrupted."""
    needs: Needs = ""
    locks: str = ""
    """What no other episode may touch at the same time."""
    once: bool = False
    """One episode lasts for the whole run."""
    outlasts_a_lease: bool = False


def _party(role: str, lab: "Lab", random: Random) -> str:
    if role == "worker":
        return lab.leader()
    if role in ("sidecar", "supervisor"):
        names = SIDECARS if role == "sidecar" else PROGRAMS
        return names[random.choice(lab._acting() or [0])]
    return random.choice(lab._replicas) if role == "replica" else role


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


def _process_scenario(about: str, kind: str, *roles: str) -> Scenario:
    def episode(lab: "Lab", random: Random, _: Variants) -> list["Injection"]:
        return [getattr(lab, kind)(_party(role, lab, random)) for role in roles]

    return Scenario(about, episode, seamless="replica" not in roles, locks="processes")


def _redis_scenario(about: str, fault: str, needs: Needs = "", once: bool = False) -> Scenario:
    return Scenario(about, lambda lab, *_: [getattr(lab, fault)()], True, needs, "redis", once)


def _broker_scenario(about: str, fault: Callable[["Lab"], "Injection"]) -> Scenario:
    return Scenario(about, lambda lab, *_: [fault(lab)], True, "three brokers", "kafka")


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
    "kill-replica": _process_scenario("Kill a replica", "kill", "replica"),
    "pause-replica": _process_scenario("Pause a replica", "pause", "replica"),
    "kill-worker": _process_scenario("Kill the leading worker", "kill", "worker"),
    "pause-worker": _process_scenario("Pause the leading worker", "pause", "worker"),
    "kill-both": _process_scenario(
        "Kill the leading worker and a replica together", "kill", "worker", "replica"
    ),
    "redis-flush": _redis_scenario("Flush Redis", "flush_redis"),
    "redis-rollback": _redis_scenario("Restore an old dump of Redis", "roll_back_redis"),
    "redis-failover": _redis_scenario(
        "Have Sentinel promote a replica that missed writes", "fail_over_redis", "sentinel"
    ),
    "redis-pushes": _redis_scenario(
        "Replay, forge, flood and drop the messages that Redis pushes", "tamper_with_pushes"
    ),
    "redis-outage": _redis_scenario(
        "Kill all of Redis, for the whole run", "stop_redis", once=True
    ),
    "kill-broker": _broker_scenario(
        "Kill the broker that leads the log, one of three", lambda lab: lab.kill_log_leader()
    ),
    "isolate-broker": _broker_scenario(
        "Cut the broker that leads the log off from the other two",
        lambda lab: lab.isolate_log_leader(),
    ),
    "blackhole-broker": _broker_scenario(
        "Cut that broker off from its clients too",
        lambda lab: lab.isolate_log_leader(from_clients=True),
    ),
    "kafka-outage": Scenario(
        "Kill all of Kafka", lambda lab, *_: [lab.stop_kafka()], locks="kafka"
    ),
}
WITH_A_SUPERVISOR = {
    f"{kind}-{role}": _process_scenario(f"{kind.title()} {whom} alone", kind, role)._replace(
        seamless=False, outlasts_a_lease=kind == "pause"
    )
    for kind in ("pause", "kill")
    for role, whom in (("sidecar", "a supervisor's sidecar"), ("supervisor", "a supervisor"))
}
"""These need --supervisor. With it, `mixed` starts with them."""
MIXED = "mixed"
ABOUT_MIXED = "Draw from all of these, two at a time, while an operator drains and evicts"
WITH_AGENTS = {
    "rolling-deploy": "Replace every supervisor and worker twice, while agents hold streams",
    "supervisor-crash": "Kill and pause supervisors that have a parent process, under the same",
    "sleep-and-wake": "Suspend idle sandboxes and wake them with requests, while processes fail",
}
"""These run the proxy. `mixed` does not draw from them."""
