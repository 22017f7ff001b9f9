"""`coordinator replica`."""

import asyncio
import logging
import re
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import click

from coordinator import Config, Operator, Reason, Refused, Replica, ReplicaStatus, Session
from coordinator.addresses import without_needless_brackets
from coordinator.cli import output
from coordinator.cli.base import FILE, Group, Seconds, attribution_options, combine
from coordinator.cli.execution import as_operator, load_config, run_async, timeout_option
from coordinator.cli.removals import AT_LEVEL_1
from coordinator.cli.sidecar import serve_sidecar
from coordinator.errors import InvalidInput, WaitTimedOut
from coordinator.protocol.enums import ReplicaState
from coordinator.protocol.values import KEY_ID_PATTERN, MAX_CAPACITY
from coordinator.sdk.replica.parent import has_parent
from coordinator.tasks import background

COLUMNS = ("id", "name", "pool", "state", "sessions", "capacity", "load", "domain", "address")
SHORTEST_PREFIX = 6
POLL_S = 0.1
LAST_MOVES_S = 2.0
"""How long after its deadline a drain is given to move the busy sessions."""

_ENDED = (ReplicaState.EVICTED, ReplicaState.EXPIRED, ReplicaState.DEAD, ReplicaState.LEFT)

log = logging.getLogger("coordinator.replica")
target_options = combine(
    click.argument("replica_id", metavar="ID"), attribution_options, timeout_option
)
replica_options = combine(
    click.option(
        "--name", required=True, help="A label. Each start is a new replica with a new id."
    ),
    click.option("--pool", default="default", help="The pool that the enrolment key is for."),
    click.option(
        "--capacity", type=click.IntRange(1, MAX_CAPACITY), default=1000, help="The most sessions."
    ),
    click.option("--domain", help="Its failure domain, such as a zone."),
    click.option("--node", help="Its node, for a per-node pool."),
    click.option(
        "--address",
        metavar="HOST:PORT",
        callback=lambda _context, _option, text: text and without_needless_brackets(text),
        help="Where routers can reach it.",
    ),
    click.option("--sandbox", help="Its one sandbox, for a dedicated pool."),
    click.option("--workspace", help="That sandbox's workspace.  [default: the configuration's]"),
    click.option(
        "--protocol", "protocols", type=int, multiple=True, default=[1], help="May be repeated."
    ),
    click.option(
        "--drain",
        "drain_s",
        type=Seconds(0, 86_400),
        help="On SIGTERM, wait this long for its sessions to move between requests.  "
        "[default: up to 20 s]",
    ),
    timeout_option,
)


@asynccontextmanager
async def joined_replica(config: Config, role: str, **options: Any) -> AsyncIterator[Replica]:
    """Join a pool with `replica_options`. SIGTERM drains the replica, then cancels the block."""
    from coordinator.telemetry.export import observed

    drain_s, loop, terminated = options.pop("drain_s"), asyncio.get_running_loop(), asyncio.Event()

    async def drain_on_sigterm(joined: Replica, block: "asyncio.Task[Any]") -> None:
        loop.add_signal_handler(signal.SIGTERM, terminated.set)
        await terminated.wait()
        if not has_parent():  # which counts the signals, since a child may get one twice
            loop.add_signal_handler(signal.SIGTERM, block.cancel)
        log.info("draining; a second SIGTERM stops at once")
        if not await joined.drain(drain_s):
            log.warning("some sessions were busy or found no room, and are handed back now")
        block.cancel()

    async with (
        observed(config.telemetry, role) as checks,
        Replica.connect(config, **options) as joined,
    ):
        checks["lease"] = lambda: joined.ready
        block = asyncio.current_task()
        async with background(*[drain_on_sigterm(joined, block)] if block else []):
            await asyncio.sleep(0)  # install the handler before the log line invites a SIGTERM
            log.info("replica %r joined pool %s as %s", joined.name, joined.pool, joined.id)
            yield joined


@click.group(cls=Group)
def replica() -> None:
    """Run, list and retire replicas."""


@replica.command()
@replica_options
def run(name: str, **options: Any) -> None:
    """Run a stand-in supervisor in the foreground.

    It activates every session and acknowledges every revision. It has no runtimes to get receipts
    from, so its pool must waive them. SIGTERM drains it; Ctrl-C hands its sessions over at once.
    """
    config = load_config()
    log.setLevel(logging.INFO)

    async def serve() -> str:
        async with joined_replica(config, "replica", name=name, **options) as joined:
            if joined.receipts == "required":
                raise InvalidInput(
                    f"pool {joined.pool} requires receipts, and a stand-in has no runtimes to get "
                    "them from; run `coordinator supervisor`, or join a pool that waives them"
                )
            with suppress(asyncio.CancelledError):
                await joined.serve(_stand_in)
        return joined.id

    output.done(id=run_async(serve()), name=name)


@replica.command()
@click.option(
    "--socket",
    "path",
    type=FILE,
    required=True,
    help="Where it listens. Only its own user can open it.",
)
@click.option(
    "--reports-activity", is_flag=True, help="A session is idle unless the program says it is busy."
)
@replica_options
def sidecar(**options: Any) -> None:
    """Run the SDK for a supervisor in another language, over gRPC on a Unix socket.

    It joins the pool when a program connects, and leaves when that program goes or hangs. SIGTERM
    drains it.
    """
    log.setLevel(logging.INFO)
    serve_sidecar(**options)


async def _stand_in(session: Session) -> None:
    await session.activate()
    log.info("%r is active", session)
    try:
        async for terms in session.revisions():
            session.acknowledge(terms)
            log.info("%r is at policy revision %d", session, terms.revision.policy_revision)
    finally:
        log.info("%r has ended", session)


@replica.command("list")
@click.option("--all", "everything", is_flag=True, help="Include replicas that ended recently.")
@timeout_option
def list_replicas(everything: bool, timeout: float) -> None:
    """List the replicas that are running or still hold sessions."""

    async def fetch(operator: Operator) -> list[ReplicaStatus]:
        return [r for r in await operator.replicas() if everything or _is_current(r)]

    _show(fetch, timeout)


@replica.command()
@target_options
def cordon(replica_id: str, timeout: float) -> None:
    """Give a replica no new sessions. ID may be a unique prefix, or a name."""
    _command(Operator.cordon, replica_id, timeout, by_name=True)


@replica.command()
@target_options
def uncordon(replica_id: str, timeout: float) -> None:
    """Undo a cordon, or call off a drain."""
    _command(Operator.uncordon, replica_id, timeout, by_name=True)


@replica.command()
@target_options
@click.option("--batch", type=click.IntRange(1, 1024), default=64, help="Sessions moved at once.")
@click.option(
    "--deadline",
    type=Seconds(0, 86_400),
    help="Wait, with a progress bar. At this time busy sessions move too, and it exits 1 if any "
    "has nowhere to go.",
)
@click.option("--force", is_flag=True, help="At the deadline, release the rest with nowhere to go.")
def drain(replica_id: str, batch: int, deadline: float | None, force: bool, timeout: float) -> None:
    """Cordon a replica and move its sessions away.

    Each moves when another replica has room and it has no request in flight, whether or not this
    command waits. ID may be a unique prefix, or a name.
    """
    if force and deadline is None:
        raise click.UsageError("--force needs --deadline.")

    async def start(operator: Operator, chosen: str) -> ReplicaStatus | None:
        send = partial(operator.drain, chosen, batch=batch, force_after=deadline if force else None)
        try:
            status = await send(deadline=deadline)
        except Refused as refusal:
            if refusal.reason not in AT_LEVEL_1:
                raise
            status = await send()  # at that level no session waits for a quiet moment
        if status is None or deadline is None:
            return status
        return await _until_empty(operator, status, deadline + (timeout if force else LAST_MOVES_S))

    _command(start, replica_id, timeout, by_name=True)


async def _until_empty(operator: Operator, status: ReplicaStatus, seconds: float) -> ReplicaStatus:
    total, give_up = status.sessions, time.monotonic() + seconds
    with output.progress("Draining", total) as update:
        while status.sessions or status.state == ReplicaState.LIVE:
            if time.monotonic() >= give_up:
                left = f"{status.sessions} of {total} sessions are left at the deadline"
                raise WaitTimedOut(f"{left}. The drain goes on; `replica uncordon` calls it off")
            await asyncio.sleep(POLL_S)
            [status] = [found for found in await operator.replicas() if found.id == status.id]
            update(total - status.sessions)
    return status


@replica.command()
@target_options
def evict(replica_id: str, timeout: float) -> None:
    """End a replica; its sessions move when its lease runs out.

    ID may be a unique prefix, or a name.
    """
    _command(Operator.evict, replica_id, timeout, by_name=True)


@replica.command()
@target_options
def fence(replica_id: str, timeout: float) -> None:
    """Attest that a replica is dead, so its sessions move at once.

    If the process still runs, two replicas may both act as a sandbox's owner. A name is not
    accepted, because it may by now belong to the dead replica's successor.
    """
    _command(Operator.attest_death, replica_id, timeout, by_name=False)


def _is_current(status: ReplicaStatus) -> bool:
    return status.state not in _ENDED or status.sessions > 0


def _command(
    act: Callable[[Operator, str], Awaitable[ReplicaStatus | None]],
    text: str,
    timeout: float,
    by_name: bool,
) -> None:
    async def send(operator: Operator) -> list[ReplicaStatus]:
        full = re.fullmatch(KEY_ID_PATTERN, text)
        status = await act(operator, text if full else await _resolve_id(operator, text, by_name))
        return [] if status is None else [status]

    _show(send, timeout)


async def _resolve_id(operator: Operator, text: str, by_name: bool) -> str:
    """Return the id of the one replica that has this id prefix or, if `by_name`, this name."""
    listed = await operator.replicas()
    same_name = [status for status in listed if status.name == text]
    named = [status.id for status in [s for s in same_name if _is_current(s)] or same_name]
    found = [s.id for s in listed if len(text) >= SHORTEST_PREFIX and s.id.startswith(text)]
    if named and not (by_name or found):
        raise InvalidInput(f"give the replica's id, not its name: {' or '.join(named)}")
    match found or named:
        case []:
            raise Refused(Reason.UNKNOWN_REPLICA, "no replica matches; see `replica list --all`")
        case [only]:
            return only
        case several:
            raise InvalidInput(f"several replicas match: {', '.join(several)}")


def _show(ask: Callable[[Operator], Awaitable[list[ReplicaStatus]]], timeout: float) -> None:
    output.print_rows(COLUMNS, as_operator(ask, timeout))
