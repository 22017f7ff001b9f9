"""Name the operation or the fault that ended a span of service, for a run's page."""

from coordinator.chaos.checker.history import History, Span
from coordinator.engine.log.chain import Chain
from coordinator.engine.rules.state import State
from coordinator.ops.audit.scan import LogScan
from coordinator.protocol.events import Event, ReleaseOrdered, SessionReleased
from coordinator.protocol.keys import PublicKey
from coordinator.protocol.records import Batch, Claim, Decision, Genesis
from coordinator.transport.ports import Record


class Causes:
    def __init__(self, history: History) -> None:
        self._history, self._logged = history, dict[tuple[str, str, int], str]()
        scan = LogScan(lambda: Chain(history.cell, 0, PublicKey(history.root)))
        scan.listener = self
        scan.read_all(Record(each.offset, None, each.data) for each in history.log)

    def on_record(self, offset: int, body: Genesis | Claim | Batch, state: State) -> None:
        pass

    def on_event(self, decision: Decision, event: Event | None) -> None:
        if isinstance(event, ReleaseOrdered | SessionReleased):
            self._logged.setdefault((*event.key, event.epoch), str(event.cause))

    def of_its_end(self, span: Span, resumes_at_its_epoch: bool = False) -> str:
        """A fault can end a session up to a lease after it has been healed."""
        history, at = self._history, span.until
        logged = None if resumes_at_its_epoch else self._logged.get((*span.sandbox, span.epoch))
        faults = [
            f"{each.kind} of {each.target}"
            for each in history.faults
            if each.proof and each.began <= span.closed_at and each.ended >= at - history.lease_s
        ]
        ending = f"its session ended as {logged}" if logged else f"{span.replica_name} stopped"
        return f"{ending}, during {' and '.join(dict.fromkeys(faults))}" if faults else ending
