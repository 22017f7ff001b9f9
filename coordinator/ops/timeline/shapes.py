"""Turn standings and events into a timeline's bars and markers."""

from coordinator.ops.timeline.page import Bar, Marker, MarkerKind
from coordinator.ops.timeline.standings import Period
from coordinator.protocol import events as e
from coordinator.protocol.codec import printable
from coordinator.protocol.enums import Cause
from coordinator.protocol.values import SandboxKey


def bar_of(period: Period, from_ms: int) -> Bar:
    """What lies before `from_ms` is cut off."""
    key, (kind, replica, name, epoch, why, _), since_ms, until_ms = period
    times = max(since_ms, from_ms) / 1000, max(until_ms, from_ms) / 1000
    owner = replica and printable(f"{name} ({replica[:6]})")
    return Bar(_label(key), kind, *times, owner, epoch, why and printable(why))


def marker_of(event: e.SandboxEvent, at_ms: int) -> Marker | None:
    kind: MarkerKind = "revocation"
    match event:
        case e.SandboxRevised():
            kind, text = "revision", f"policy revision {event.revision.policy_revision}"
        case e.SandboxRestarted(cause=Cause.MIGRATED):
            text = f"migrated, as generation {event.generation}"
        case e.SandboxRestarted() | e.GenerationStopped():
            text = f"generation {event.generation}: {event.cause}"
        case e.SandboxDeleted():
            text = str(event.cause)
        case _:
            return None
    return Marker(_label(event.key), kind, at_ms / 1000, printable(text))


def _label(key: SandboxKey) -> str:
    return printable("/".join(key))
