"""Routes that list events in pages, or stream them."""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Query
from fastapi.responses import StreamingResponse

from coordinator.api.bodies import EventPage
from coordinator.api.log_index import cursor_after
from coordinator.api.service import Authenticated, Caller
from coordinator.errors import CoordinatorError, Refused
from coordinator.protocol.enums import Reason
from coordinator.protocol.events import Event

MAX_PAGE = 1000
MAX_STREAMS = 32
IDLE_S = 2.0
GATHER_S = 0.02
_CURSOR = r"^[0-9]{1,24}$"

router = APIRouter(prefix="/v1/events", tags=["events"])
After = Annotated[str | None, Query(pattern=_CURSOR, description="An event's id, or a `cursor`.")]


async def _filter(
    caller: Authenticated,
    workspace: Annotated[str | None, Query(max_length=256)] = None,
    sandbox: Annotated[str | None, Query(max_length=256)] = None,
) -> Callable[[Event], bool]:
    if workspace is not None:
        caller.require(workspace)

    def wanted(event: Event) -> bool:
        if sandbox not in (None, getattr(event, "sandbox", None)):
            return False
        about = getattr(event, "workspace", None)
        return workspace in (None, about) and caller.may_read(about)

    return wanted


EventFilter = Annotated[Callable[[Event], bool], Depends(_filter)]


def _page(
    caller: Caller, wanted: Callable[[Event], bool], after: int | None, limit: int
) -> EventPage:
    index, end = caller.cell.log_index, cursor_after(caller.chain.end.seq)
    if after is not None and not index.holds(caller.chain, after):
        raise Refused("cursor_gone", "those events are no longer held; list again for a new cursor")
    entries = index.latest(wanted, limit) if after is None else index.after(after, wanted, limit)
    cursor = entries[-1].id if after is not None and len(entries) == limit else end
    return EventPage(events=[entry.view(caller.state) for entry in entries], cursor=str(cursor))


@router.get("")
async def list_events(
    caller: Authenticated,
    wanted: EventFilter,
    after: After = None,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100,
) -> EventPage:
    """The events after a cursor, or without one the latest. The oldest comes first."""
    return _page(caller, wanted, None if after is None else int(after), limit)


@router.get(
    "/stream",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def stream_events(
    caller: Authenticated,
    wanted: EventFilter,
    after: After = None,
    last_event_id: Annotated[str | None, Header(pattern=_CURSOR)] = None,
) -> StreamingResponse:
    """Server-sent events, from a cursor or from now. Reconnect with `Last-Event-ID`."""
    cursor = int(last_event_id or after or cursor_after(caller.chain.end.seq))
    _page(caller, wanted, cursor, 1)  # refuse an old cursor while a status can still be sent
    if caller.service.streams[caller.role, caller.holder] >= MAX_STREAMS:
        raise Refused(Reason.RATE_LIMITED, f"a caller has at most {MAX_STREAMS} streams here")
    return StreamingResponse(_stream(caller, wanted, cursor), media_type="text/event-stream")


async def _stream(
    caller: Caller, wanted: Callable[[Event], bool], cursor: int
) -> AsyncIterator[str]:
    cell, service, holder = caller.cell, caller.service, (caller.role, caller.holder)
    service.streams[holder] += 1
    try:
        with suppress(CoordinatorError):  # the client learns the cause when it reconnects
            while not service.closing and service.streams[holder] <= MAX_STREAMS:
                # An expired token or a revoked key ends a stream that is already open.
                caller = await service.authenticate(caller.token, caller.workspace)
                if caller.cell is not cell:  # a cursor means nothing in another cell
                    break
                page = _page(caller, wanted, cursor, MAX_PAGE)
                lines = [f"id: {x.id}\ndata: {x.model_dump_json()}\n\n" for x in page.events]
                # An id with no data advances an idle client's cursor, and acts as a keep-alive.
                yield "".join([*lines, f"id: {page.cursor}\n\n"])
                cursor = int(page.cursor)
                if cursor == cursor_after(caller.chain.end.seq):
                    await cell.follower.moved(IDLE_S)
                    await service.clock.sleep(GATHER_S)
    finally:
        service.streams[holder] -= 1
