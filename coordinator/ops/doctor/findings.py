"""The result of one check."""

from collections.abc import AsyncIterator
from typing import Literal, NamedTuple

from coordinator.errors import InvalidInput, TooOld, Unavailable
from coordinator.transport.ports import OutOfRange

Status = Literal["ok", "warn", "fail", "unknown"]

NOTICEABLE_SKEW_MS = 2_000
HARMFUL_SKEW_MS = 60_000
"""How long a command stays valid after its timeout. More skew than this makes commands expire."""
_IF_UNREACHABLE = (
    "follow any advice in the message; otherwise check the address, the credentials, and that the "
    "user has the rights that `coordinator acl doctor` prints"
)


class Finding(NamedTuple):
    check: str
    status: Status
    message: str
    remedy: str | None = None


async def collect(check: str, findings: AsyncIterator[Finding]) -> list[Finding]:
    """Gather a check's findings. An error ends the check, and becomes its last finding."""
    found: list[Finding] = []
    try:
        async for finding in findings:
            found.append(finding)
    except (Unavailable, InvalidInput) as error:
        found.append(Finding(check, "fail", str(error), _IF_UNREACHABLE))
    except TooOld as error:
        found.append(Finding(check, "fail", str(error), "run the cell's own release"))
    except OutOfRange:
        found.append(Finding(check, "unknown", "the log changed as it was read", "run this again"))
    return found


def skew(one: str, other: str, ahead_ms: int, *, affects_expiry: bool) -> Finding:
    """Judge the difference of two clocks. It can fail only if commands and grants expire by it."""
    way = "ahead of" if ahead_ms >= 0 else "behind"
    message = f"{one} is {abs(ahead_ms) / 1000:.2f} s {way} {other}"
    if abs(ahead_ms) < NOTICEABLE_SKEW_MS:
        return Finding("clock skew", "ok", message)
    harmful = affects_expiry and abs(ahead_ms) >= HARMFUL_SKEW_MS
    return Finding("clock skew", "fail" if harmful else "warn", message, "run NTP on both")
