"""Let another process act for a session, on a deadline that it compares with its own clock."""

from typing import Self

from coordinator.sdk.replica.replica import Replica
from coordinator.sdk.replica.session import Session


def deadline_of(replica: Replica) -> float:
    """Return when its sessions must stop. Before passing it on, pass on each end and revision."""
    return replica._table.lease.grace_until


class Delegation:
    """Until the block ends, the cell is not told that the session has stopped."""

    def __init__(self, session: Session) -> None:
        self._session, self._run = session, session._run

    def __enter__(self) -> Self:
        self._session._require_open()
        self._run.is_delegated = True
        return self

    def __exit__(self, *_: object) -> None:
        self._session._table.stopped(self._run, self._session._now())
        self._session._apply_changes()

    @property
    def ended(self) -> str | None:
        """Why the session has ended, if it has."""
        return self._run.ended

    @property
    def revision(self) -> int:
        """The number of the latest revision, whose policy may still be on its way."""
        return self._run.assignment.revision.number
