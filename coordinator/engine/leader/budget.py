"""The limits on what one batch may hold, which keep any one sender from delaying the others."""

from collections import Counter

from coordinator.protocol.enums import Lane

LANE_MESSAGES = 512
LANE_BYTES = 128 * 1024
"""Each lane's share of a batch. The envelope that crosses it is still taken whole."""
TIMER_EVENTS = 512
UNKNOWN_SENDERS_ANSWERED = 16
POLICY_BYTES = 4 * 1024 * 1024
"""Of policy documents sent to replicas with one batch. Beyond it, a replica has to ask again."""
POLICY_READS = 8
"""How many policy documents the replies of one batch may carry."""


class BatchBudget:
    def __init__(self) -> None:
        self.messages: Counter[Lane] = Counter()
        self.timer_events_left = TIMER_EVENTS
        self.has_compacted = False
        self._policies: dict[tuple[str, bytes], int] = {}
        self._bytes: Counter[Lane] = Counter()
        self._unknown_senders, self._policy_reads, self._configured = 0, 0, False

    @property
    def any_used_up(self) -> bool:
        return self.timer_events_left <= 0 or not all(map(self.has_room, Lane))

    def has_room(self, lane: Lane) -> bool:
        return self.messages[lane] < LANE_MESSAGES and self._bytes[lane] < LANE_BYTES

    def charge(self, lane: Lane, messages: int, size: int) -> None:
        self.messages[lane] += messages
        self._bytes[lane] += size

    def may_answer_unknown_sender(self) -> bool:
        """Ration these answers: each costs a signature, and anyone who can reach Kafka can ask."""
        self._unknown_senders += 1
        return self._unknown_senders <= UNKNOWN_SENDERS_ANSWERED

    def may_send_policy(self, replica: str, digest: bytes, size: int) -> bool:
        if (replica, digest) in self._policies or sum(self._policies.values()) >= POLICY_BYTES:
            return False
        self._policies[replica, digest] = size
        return True

    def may_read_policy(self) -> bool:
        self._policy_reads += 1
        return self._policy_reads <= POLICY_READS

    def may_configure(self) -> bool:
        """Allow one declaration, and give it the lane's whole share: it can inflate many times."""
        first, self._configured = not self._configured, True
        self.messages[Lane.COMMANDS] = LANE_MESSAGES
        return first
