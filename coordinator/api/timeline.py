"""The timeline of the events that this server still holds."""

import asyncio
from itertools import islice
from typing import Annotated

from fastapi import APIRouter, Query, Response

from coordinator.api.service import Who
from coordinator.ops.timeline import Timeline, render
from coordinator.ops.timeline.lanes import Lanes
from coordinator.ops.timeline.page import policy
from coordinator.protocol.enums import Phase
from coordinator.protocol.events import SandboxEvent
from coordinator.protocol.values import SandboxKey

MAX_QUIET_SESSIONS = 20_000

router = APIRouter()
Name = Annotated[str | None, Query(max_length=256)]


@router.get("/timeline", include_in_schema=False)
async def timeline(who: Who, workspace: Name = None, sandbox: Name = None) -> Response:
    who.require(workspace)
    state, entries, lanes = who.state, who.service.journal.all(), Lanes()
    end = state.time.wall_ms / 1000
    start = entries[0].time_ms / 1000 if entries else end - 1
    names = {name: f"{row.name} ({name[:6]})" for name, row in state.replicas.items()}

    def shown(key: SandboxKey) -> bool:
        return workspace in (None, key.workspace) and sandbox in (None, key.id)

    held = (state.sandboxes[key] for keys in state.held.values() for key in keys if shown(key))
    active = list(islice((row for row in held if row.phase is Phase.ACTIVE), MAX_QUIET_SESSIONS))

    def draw() -> str:
        events = [
            (x.time_ms, e)
            for x in entries
            if isinstance(e := x.event, SandboxEvent) and shown(e.key)
        ]
        begun: set[SandboxKey] = set()
        for at_ms, event in events:
            owner = getattr(event, "replica", "")
            if owner and event.key not in begun and event.kind != "session_reserved":
                lanes.begin(
                    event.key,
                    start,
                    "active",
                    names.get(owner, owner[:6]),
                    getattr(event, "epoch", None),
                )
            begun.update([event.key] if owner else [])
            lanes.add(at_ms / 1000, event, names.get(owner, owner[:6]))
        for row in active:
            if row.key not in begun:
                lanes.begin(row.key, start, "active", names[row.owned.replica], row.epoch)
        lanes.end_all(end)
        summary = "Recent events only. `coordinator audit timeline` draws any period from the log."
        title = f"Ownership in cell {state.cell}"
        return render(Timeline(title, summary, lanes.bars, lanes.marks, unix_time=True))

    headers = {"content-security-policy": f"{policy()}; frame-ancestors 'none'; base-uri 'none'"}
    return Response(await asyncio.to_thread(draw), headers=headers, media_type="text/html")
