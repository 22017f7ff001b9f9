"""What a check comes to."""

from collections.abc import AsyncIterator
from typing import Literal, NamedTuple

from coordinator.errors import InvalidInput, Unavailable
from coordinator.transport.ports import OutOfRange

Status = Literal["ok", "warn", "fail", "unknown"]

NOTICEABLE_SKEW_MS = 2_000
HARMFUL_SKEW_MS = 60_000
"""A command's life beyond its timeout."""


class Finding(NamedTuple):
    check: str
    status: Status
    message: str
    remedy: str | None = None


async def collect(check: str, findings: AsyncIterator[Finding]) -> list[Finding]:
    """An error fails the check, and leaves what would have followed it unmade."""
    found: list[Finding] = []
    try:
        async for finding in findings:
            found.append(finding)
    except (Unavailable, InvalidInput) as error:
        remedy = "check its address and credentials, and that the user has `coordinator acl doctor`"
        found.append(Finding(check, "fail", str(error), None if ";" in str(error) else remedy))
    except OutOfRange:
        found.append(Finding(check, "unknown", "the log changed as it was read", "run this again"))
    return found


def skew(one: str, other: str, ahead_ms: int, *, decides: bool) -> Finding:
    """If it `decides`, commands and grants expire by the difference."""
    way = "ahead of" if ahead_ms >= 0 else "behind"
    message = f"{one} is {abs(ahead_ms) / 1000:.2f} s {way} {other}"
    if abs(ahead_ms) < NOTICEABLE_SKEW_MS:
        return Finding("clock skew", "ok", message)
    harmful = decides and abs(ahead_ms) >= HARMFUL_SKEW_MS
    return Finding("clock skew", "fail" if harmful else "warn", message, "run NTP on both")
