"""The route that gives usage, summed for each window and for each workspace."""

from heapq import nlargest
from typing import Annotated, Literal

from fastapi import APIRouter, Query

from coordinator.api.bodies import UsageReport, UsageView
from coordinator.api.events import MAX_PAGE
from coordinator.api.service import Authenticated
from coordinator.errors import InvalidInput
from coordinator.ops.requests.rows import LAST_MS
from coordinator.ops.usage import reader, rows

MAX_WINDOWS = 1000
WINDOWS_BY_DEFAULT = 48

router = APIRouter(tags=["audit"])
Time = Annotated[int | None, Query(ge=0, le=LAST_MS // 2)]


@router.get("/v1/usage")
async def usage(
    caller: Authenticated,
    workspace: Annotated[str | None, Query(max_length=256)] = None,
    by: Literal["hour", "day"] = "hour",
    from_ms: Time = None,
    to_ms: Time = None,
) -> UsageReport:
    """One workspace's usage, or with an operator's token the cell's, in whole UTC hours or days."""
    caller.require(workspace)
    follower, size = caller.cell.follower, rows.WINDOW_MS[by]
    to_ms = follower.wall_ms() if to_ms is None else to_ms
    from_ms = max(to_ms - (WINDOWS_BY_DEFAULT - 1) * size, 0) if from_ms is None else from_ms
    wanted = reader.Wanted(*rows.whole_windows(from_ms, to_ms, by), workspace)
    if wanted.to_ms - wanted.from_ms > MAX_WINDOWS * size:
        raise InvalidInput(f"a period has at most {MAX_WINDOWS} windows")
    async with caller.kafka_reads:
        hours, through_ms = await reader.stored(follower.connection, wanted)
    windows = rows.by_window(rows.summed(hours, lambda row: row.start), by, through_ms)
    workspaces = rows.summed(hours, lambda row: row.workspace)
    return UsageReport(
        from_ms=wanted.from_ms,
        to_ms=wanted.to_ms,
        through_ms=through_ms,
        behind_ms=max(caller.state.time.wall_ms - through_ms, 0),
        windows=[
            UsageView(**row.document() | {"workspace": workspace})
            for row in rows.summed(windows, lambda row: row.start)
        ],
        workspaces=[
            UsageView(**row.document())
            for row in nlargest(MAX_PAGE, workspaces, key=lambda row: row.active_seconds)
        ],
        workspace_count=len(workspaces),
    )
