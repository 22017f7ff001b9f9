"""Wait for the outcome of a suspend that the sandbox's owner may decline."""

from collections.abc import Awaitable, Callable

from coordinator.clock import Clock
from coordinator.errors import Refused, WaitTimedOut
from coordinator.protocol.enums import Cause, Phase, Reason
from coordinator.protocol.replies import SandboxStatus
from coordinator.sdk.status_reader import CATCH_UP_S, LONGEST_POLL_S


async def owners_answer(
    status: SandboxStatus,
    read: Callable[[], Awaitable[SandboxStatus]],
    clock: Clock,
    timeout: float,
) -> SandboxStatus:
    """`read` must give a status from the log, since the caller may go on to stop the sandbox."""
    give_up, wait_s = clock.now() + timeout, CATCH_UP_S
    while status.owner and status.reason == Cause.SUSPENDED:
        if clock.now() >= give_up:
            raise WaitTimedOut(f"after {timeout:g} s its owner has not answered; it may yet agree")
        await clock.sleep(wait_s)
        status, wait_s = await read(), min(2 * wait_s, LONGEST_POLL_S)
    if status.phase is not Phase.SUSPENDED:
        raise Refused(Reason.NOT_IDLE, f"it has been in use, or has changed, and is {status.phase}")
    return status
