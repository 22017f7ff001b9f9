"""Serve a timeline of the period that this server holds."""

import asyncio
from itertools import islice
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Response

from coordinator.api.service import Authenticated
from coordinator.ops.audit.times import format_time
from coordinator.ops.timeline import Timeline, render
from coordinator.ops.timeline.page import content_security_policy
from coordinator.ops.timeline.shapes import bar_of, marker_of
from coordinator.protocol.events import SandboxEvent
from coordinator.protocol.values import SandboxKey

MAX_QUIET_SANDBOXES = 20_000

router = APIRouter()
Name = Annotated[str | None, Query(max_length=256)]


@router.get("/timeline", include_in_schema=False)
async def timeline(caller: Authenticated, workspace: Name = None, sandbox: Name = None) -> Response:
    caller.require(workspace)

    def shown(key: SandboxKey) -> bool:
        return workspace in (None, key.workspace) and sandbox in (None, key.id)

    state, index, now_ms = caller.state, caller.cell.log_index, caller.cell.follower.wall_ms()
    (from_ms, ended), standings, entries = index.periods(state), index.standings(state), index.all()
    periods = [each for each in ended if each.until_ms >= from_ms and shown(each.key)]
    changed = {each.key for each in periods}
    others = (key for key in standings.keys() if shown(key) and key not in changed)  # noqa: SIM118
    periods += standings.open_periods([*changed, *islice(others, MAX_QUIET_SANDBOXES)], now_ms)
    summary = f"From {format_time(from_ms)}, and bars that begin then may have begun earlier. "
    if next(others, None):
        summary += f"Only {MAX_QUIET_SANDBOXES:,} of the unchanged sandboxes are shown. "
    summary += "`coordinator audit timeline` draws any period from the log."
    back = f"./#{urlencode({'workspace': workspace, 'sandbox': sandbox})}" if sandbox else "./"

    def draw() -> str:
        bars = [bar_of(each, from_ms) for each in periods]
        marks = [
            marker
            for _, at_ms, event, *_ in entries
            if at_ms >= from_ms and isinstance(event, SandboxEvent) and shown(event.key)
            if (marker := marker_of(event, at_ms))
        ]
        title = f"Ownership in cell {state.cell}"
        return render(Timeline(title, summary, bars, marks, unix_time=True, back=back))

    policy = f"{content_security_policy()}; frame-ancestors 'none'; base-uri 'none'"
    headers = {"content-security-policy": policy}
    return Response(await asyncio.to_thread(draw), headers=headers, media_type="text/html")
