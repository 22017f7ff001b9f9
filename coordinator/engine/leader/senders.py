"""What a leader knows about its senders apart from the log: their rates and their releases."""

from collections import defaultdict

from cachetools import FIFOCache

from coordinator.engine.leader.rate_limits import RateLimits
from coordinator.engine.rules.state import State
from coordinator.protocol.levels import LATEST_LEVEL, RELEASE, Software
from coordinator.protocol.replies import RunningSoftware, UpgradeStatus

SENDERS_REMEMBERED = 65_536
CLIENTS_LISTED_MS = 10 * 60 * 1000
NAMES_LISTED = 10
GROUPS_LISTED = 100


class Senders:
    def __init__(self) -> None:
        self.rate_limits = RateLimits()
        self._replicas: FIFOCache[str, bytes | None] = FIFOCache(SENDERS_REMEMBERED)
        self._clients: FIFOCache[tuple[str, Software], int] = FIFOCache(SENDERS_REMEMBERED)
        """When each key was last used by each release. Many processes may share a key."""

    def note(self, state: State, sender: str, record_key: bytes | None, cell_ms: int) -> None:
        if sender in state.directives:
            self._replicas[sender] = record_key and record_key[:64]
        elif sender in state.keys:
            self._clients[sender, Software.parse(record_key)] = cell_ms

    def upgrade_status(self, state: State, cell_ms: int) -> UpgradeStatus:
        groups: defaultdict[tuple[str, str | None, str | None], list[str]] = defaultdict(list)
        for replica in state.directives:
            known = replica in self._replicas
            software = Software.parse(self._replicas[replica]) if known else None
            group = "replica", software and software.release, _replica_problem(software)
            groups[group].append(state.replicas[replica].name)
        for (sender, software), seen_ms in self._clients.items():
            if (key := state.keys.get(sender)) and cell_ms - seen_ms < CLIENTS_LISTED_MS:
                groups[key.role.value, software.release, software.problem].append(key.holder)
        running = [RunningSoftware(role="leader", release=RELEASE, count=1, names=())]
        # Those with a problem come first, so that the limit cannot hide them all.
        for group in sorted(groups, key=lambda group: (group[2] is None, group[0]))[:GROUPS_LISTED]:
            (role, release, problem), names = group, groups[group]
            shown = tuple(sorted(set(names))[:NAMES_LISTED])
            running.append(
                RunningSoftware(
                    role=role, release=release, problem=problem, count=len(names), names=shown
                )
            )
        return UpgradeStatus(level=state.level, latest=LATEST_LEVEL, running=tuple(running))


def _replica_problem(software: Software | None) -> str | None:
    if software is None:
        return "has not reported to this leader yet"
    if software.level >= LATEST_LEVEL and not software.reads_pool_topic:
        return "cannot read its pool's topic yet; see `coordinator acl`"
    return software.problem
