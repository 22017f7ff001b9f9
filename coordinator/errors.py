"""The errors that the SDK raises."""


class CoordinatorError(Exception):
    """The base of every error in this package."""


class InvalidInput(CoordinatorError, ValueError):
    """An argument, a file or a message is not usable. Nothing was changed."""


class Refused(CoordinatorError):
    """The cell refused a command. `reason` is a stable name from `Reason`."""

    def __init__(self, reason: str, detail: str, path: tuple[str, ...] = ()) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = reason
        self.detail = detail
        self.path = path


class Unavailable(CoordinatorError):
    """Something did not answer. `service` is "kafka", "redis", "worker" or "kubernetes"."""

    def __init__(self, service: str, message: str) -> None:
        super().__init__(message)
        self.service = service


class OutcomeUnknown(Unavailable):
    """A command may or may not have been applied. Repeat it with `command_id` to find out."""

    def __init__(self, service: str, message: str, command_id: str) -> None:
        advice = f"the outcome is unknown, so repeat command id {command_id}"
        super().__init__(service, f"{message}; {advice}")
        self.command_id = command_id


class WaitTimedOut(CoordinatorError, TimeoutError):
    """A sandbox did not reach the awaited phase in time. The message says where it is."""


class Fenced(CoordinatorError):
    """The caller has no right to act on the sandbox now."""


class Dismissed(CoordinatorError):
    """An operator evicted this replica or attested its death, so it does not join again."""


class Halted(CoordinatorError):
    """A cell's log cannot be trusted from some point on, so nothing more is decided."""


class TooOld(CoordinatorError):
    """The cell is at a format level that this release cannot read. Nothing is damaged."""


class Damaged(CoordinatorError):
    """A log, an archive or a snapshot is incomplete or altered, so it is not used."""

    def __init__(self, what: str, offset: int, why: str) -> None:
        super().__init__(f"{what} cannot be trusted from offset {offset}: {why}")
        self.what, self.offset, self.why = what, offset, why


class NotConfirmed(CoordinatorError):
    """A command that cannot be undone was not confirmed, and changed nothing."""
