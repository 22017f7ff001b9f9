"""A busy cell that is copied for each round, and the invariants of its leader under any input."""

from copy import deepcopy
from functools import cache

from coordinator.protocol import commands as c
from coordinator.protocol import tokens
from coordinator.protocol.claims import Receipt
from coordinator.protocol.enums import Reason
from coordinator.protocol.records import Batch
from coordinator.protocol.values import MAX_RECORD_BYTES
from tests.contract.history import RUNTIME
from tests.fuzz.corpus import DECLARATION, SECOND
from tests.story import KEYS, Cell

MAX_BATCHES_PER_INPUT = 16
LOG_BYTES_PER_BYTE = 16
LOG_BYTES_PER_INPUT = 16 * 1024
LOG_BYTES_PER_FORGERY = 1024


class FuzzCell(Cell):
    """On replica a, `box` is reserved and `live` is active. Replica b serves workspace `small`."""

    def __init__(self):
        super().__init__(receipts=True)
        owner = self.join("a")
        owner.activates = False
        assert self.apply(**{k: v for k, v in DECLARATION.items() if k != "version"}).changes
        self.join("b", pool="canary", enrolment=SECOND)
        self.admit_many(3, workspace="small")
        for name in ("box", "live"):
            self.admit(name, runtime_key=RUNTIME.public.raw, policy=name.encode())
        owner.table.request_activation(owner.handler_runs["live"], self.receipt("live"))
        self.run()
        owner.table.attach(owner.handler_runs["live"])
        self.run()
        self.reader = self.replay()
        self.publications.clear()

    def receipt(self, sandbox):
        session = {"sandbox": sandbox, "generation": "1", "epoch": self.row(sandbox).epoch}
        session |= {"cell": "default", "workspace": "default", "replica": self.replicas["a"].id}
        return tokens.issue(RUNTIME, Receipt(**session, nonce=bytes(16)))

    def give(self, lane, data, forged=False, size=None):
        """Deliver one record, and return the decisions it leads to. `size` is its inflated size."""
        self._follow()
        start, self.replies = len(self.log), {}

        def settles():
            assert len(self.log) - start <= MAX_BATCHES_PER_INPUT, "the cell does not settle"

        self.watch = settles
        self.put(lane, data)
        try:
            self.run()
        finally:
            self.watch = lambda: None
        allowed = LOG_BYTES_PER_INPUT + LOG_BYTES_PER_BYTE * (size or len(data))
        assert sum(map(len, self.log[start:])) <= (LOG_BYTES_PER_FORGERY if forged else allowed)
        decisions = self._follow()
        assert not (forged and decisions), "a forgery was logged as a known sender's"
        return decisions

    def assert_healthy(self, random):
        """Let timers act on whatever got in. The cell must then answer, and equal its log."""
        self.advance(random.choice((0, 0, 0, 1500, 4000, 16_000)))
        revoked = KEYS.operator.public.id in self.state.revoked_keys
        batches = len(self.log)
        assert self.send(c.Describe(), KEYS.operator) == (Reason.KEY_REVOKED if revoked else None)
        assert len(self.log) > batches
        self._follow()
        assert self.reader.state.copy() == self.state.copy()

    def _follow(self):
        decisions = []
        for offset in range(self.reader.offset, len(self.log)):
            assert len(self.log[offset]) <= MAX_RECORD_BYTES
            batch = self.reader.read(offset, self.log[offset])
            assert isinstance(batch, Batch)
            decisions += batch.decisions
        return decisions


prototype = cache(FuzzCell)


def fresh_cell():
    return deepcopy(prototype())
