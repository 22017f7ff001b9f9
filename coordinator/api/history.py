"""The route that reads one thing's whole history from the log, newest first."""

from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Query

from coordinator.api.bodies import HistoryEnd, HistoryPage
from coordinator.api.events import MAX_PAGE, After
from coordinator.api.log_index import RecentEvent, cursor_after, events_of
from coordinator.api.service import Authenticated
from coordinator.protocol.events import ReplicaJoined, SandboxAdmitted
from coordinator.protocol.records import decode_batch_fast
from coordinator.replay.backwards import Link, accepted_from

READ_S = 1.0
"""After this long it answers with what it has found, and says where to go on."""
_NEXT = r"^[0-9]{1,18}-[0-9a-f]{64}-[0-9]{1,24}$"

router = APIRouter(tags=["operators"])
Name = Annotated[str | None, Query(max_length=256)]


@router.get("/v1/history")
async def history(
    caller: Authenticated,
    workspace: Name = None,
    sandbox: Name = None,
    replica: Name = None,
    pool: Name = None,
    before: Annotated[str | None, Query(pattern=_NEXT, description="A page's `next`.")] = None,
    after: After = None,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100,
) -> HistoryPage:
    """The events that name all of these, newest first. A page may be short and have a next."""
    caller.require(None)
    given = {"workspace": workspace, "sandbox": sandbox, "replica": replica, "pool": pool}
    names = {field: name for field, name in given.items() if name is not None}
    is_one_sandbox = names.keys() == {"workspace", "sandbox"}
    earliest = SandboxAdmitted if is_one_sandbox else ReplicaJoined if replica else ()
    tip, clock, found = caller.chain.end, caller.service.clock, list[RecentEvent]()
    start, below = Link(tip.offset, tip.hash), cursor_after(tip.seq) + 1
    if before is not None:
        offset, digest, number = before.split("-")
        start, below = Link(int(offset), bytes.fromhex(digest)), int(number)

    def page(end: HistoryEnd | None, link: Link | None = None, number: int = 0) -> HistoryPage:
        return HistoryPage(
            events=[each.view(caller.state) for each in found],
            cursor=str(cursor_after(tip.seq)),
            next=link and f"{link.offset}-{link.hash.hex()}-{number}",
            end=end,
        )

    batches = accepted_from(caller.cell.follower.connection, start)
    async with caller.kafka_reads, aclosing(batches):
        stop_at = clock.now() + READ_S
        async for link, frame, seq in batches:
            if seq is None:
                return page("recovery" if caller.state.incarnation else "start")
            if after is not None and cursor_after(seq) <= int(after):
                return page("after")
            if clock.now() > stop_at and link.hash != start.hash:
                return page(None, link, cursor_after(seq) + 1)
            if not all(name.encode(errors="replace") in frame.body for name in names.values()):
                continue
            for each in reversed(events_of(decode_batch_fast(frame))):
                is_named = all(getattr(each.event, f, None) == name for f, name in names.items())
                if is_named and int(after or -1) < each.id < below:
                    if len(found) == limit:
                        return page(None, link, each.id + 1)
                    found.append(each)
                    if isinstance(each.event, earliest):
                        return page("start")
    return page("trimmed")
