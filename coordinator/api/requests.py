"""The route that lists what the proxy allowed and denied for one sandbox."""

import sys
from typing import Annotated

from fastapi import APIRouter, Query

from coordinator.api.bodies import HistoryEnd, RequestPage, RequestView
from coordinator.api.events import MAX_PAGE
from coordinator.api.history import READ_S
from coordinator.api.service import Authenticated
from coordinator.engine.rules.status import sandbox_status
from coordinator.ops.requests.gaps import first_unfinished_epoch
from coordinator.ops.requests.reader import Cursor, RequestReader, Selection
from coordinator.protocol.codec import checked
from coordinator.protocol.values import AboutSandbox

_CURSOR = r"^[0-9]{1,18}-[0-9]{1,18}$"

router = APIRouter(tags=["audit"])
Name = Annotated[str, Query(max_length=256)]


@router.get("/v1/requests")
async def requests(
    caller: Authenticated,
    workspace: Name,
    sandbox: Name,
    denied: bool = False,
    before: Annotated[str | None, Query(pattern=_CURSOR, description="A page's `next`.")] = None,
    after: Annotated[str | None, Query(pattern=_CURSOR, description="A page's `cursor`.")] = None,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100,
) -> RequestPage:
    """A sandbox's decision records, newest first.

    A page may be short and have a next, or exceed `limit` by 255. `after` is ignored once another
    epoch has ended, so that a gap in its records is shown.
    """
    caller.require(workspace)
    key, follower = (
        checked(AboutSandbox, workspace=workspace, sandbox=sandbox).key,
        caller.cell.follower,
    )
    row = caller.state.sandboxes.get(key)
    below = first_unfinished_epoch(sandbox_status(row), follower.wall_ms()) if row else None
    start, known = _parsed(before) or Cursor(sys.maxsize, below), _parsed(after)
    newer_than = known.offset if known and known.below_epoch == (below or 0) else None
    reader, wanted = RequestReader(follower.connection), Selection(denied)
    async with caller.kafka_reads:
        page = await reader.newest(key, wanted, limit, start, after=newer_than, seconds=READ_S)
    end: HistoryEnd = (
        "after" if newer_than is not None else "trimmed" if page.has_expired else "start"
    )
    return RequestPage(
        events=[RequestView(**row.document(), request=row.request) for row in reversed(page.rows)],
        cursor=f"{page.end}-{below or 0}",
        next=page.next and f"{page.next.offset}-{page.next.below_epoch}",
        end=None if page.next else end,
        unverified=reader.verifier.refused,
    )


def _parsed(cursor: str | None) -> Cursor | None:
    offset, _, epoch = (cursor or "").partition("-")
    return Cursor(int(offset), int(epoch)) if cursor else None
