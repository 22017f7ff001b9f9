"""Drop repeated batches, and find where one sandbox's decision records may be missing. No I/O.

A supervisor numbers each session's batches and marks the last. One that is killed cannot send what
it still held, so an epoch that has ended without that mark is reported.
"""

from collections.abc import Iterator
from typing import NamedTuple

from coordinator.ops.requests.batches import VerifiedBatch
from coordinator.ops.requests.rows import Decided, missing
from coordinator.protocol.replies import SandboxStatus
from coordinator.protocol.values import EPOCH_COUNT_BITS, SandboxKey

IN_FLIGHT_MS = 3000
"""For how long after a session ends its last batch may be on its way."""


class _Newest(NamedTuple):
    place: tuple[int, int]
    last: bool
    at_ms: int


def first_unfinished_epoch(status: SandboxStatus, now_ms: int) -> int:
    """Return the lowest epoch whose supervisor may still be sending."""
    if (status.since_ms or 0) > now_ms - IN_FLIGHT_MS:
        return max(status.epoch - 1, 0)
    return status.epoch if status.owner_id else status.epoch + 1


class GapFinder:
    def __init__(self, key: SandboxKey) -> None:
        self._key = key
        self.epochs: dict[int, _Newest] = {}
        self._holes: list[Decided] = []

    def add(self, batch: VerifiedBatch) -> bool:
        """Take batches in the topic's order, and return False for a repeat."""
        epoch, (run, number) = batch.grant.epoch, batch.place
        if before := self.epochs.get(epoch):
            if batch.place <= before.place:
                return False
            if not (number == 0 if before.last else before.place == (run, number - 1)):
                why = f"the topic lacks records of epoch {epoch} before batch {run}.{number}"
                self._holes.append(missing(*self._key, epoch, batch.at_ms, why))
        self.epochs[epoch] = _Newest(batch.place, batch.last, batch.at_ms)
        return True

    def gaps(self, below: int, from_the_start: bool) -> Iterator[Decided]:
        """Yield a row for each gap, in the epochs `below` that one.

        Epochs before the first that was seen count only if the topic was read `from_the_start`.
        """
        yield from self._holes
        if not self.epochs:
            return
        seen = sorted(self.epochs)
        if from_the_start:
            yield from self._unseen(1, min(seen[0], below), self.epochs[seen[0]].at_ms)
        for epoch, following in zip(seen, [*seen[1:], below], strict=True):
            newest = self.epochs[epoch]
            if epoch < below and not newest.last:
                why = (
                    f"the supervisor of epoch {epoch} did not finish; later records may be missing"
                )
                yield missing(*self._key, epoch, newest.at_ms, why)
            yield from self._unseen(epoch + 1, min(following, below), newest.at_ms)

    def _unseen(self, first: int, end: int, at_ms: int) -> Iterator[Decided]:
        # A recovery makes the epoch jump, and the numbers that it skips were never used.
        first = max(first, (end >> EPOCH_COUNT_BITS << EPOCH_COUNT_BITS) + 1)
        if first < end:
            which = f"epoch {first}" if first == end - 1 else f"epochs {first} to {end - 1}"
            why = f"no supervisor sent anything for {which}; records may be missing"
            yield missing(*self._key, first, at_ms, why)
