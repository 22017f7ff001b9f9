"""Serve a timeline page of the recent events that this server holds."""

import asyncio
from itertools import islice
from typing import Annotated

from fastapi import APIRouter, Query, Response

from coordinator.api.service import Authenticated
from coordinator.ops.timeline import Timeline, render
from coordinator.ops.timeline.builder import TimelineBuilder
from coordinator.ops.timeline.page import content_security_policy
from coordinator.protocol.enums import Phase
from coordinator.protocol.events import SandboxEvent, SessionReserved
from coordinator.protocol.values import SandboxKey

MAX_QUIET_SESSIONS = 20_000

router = APIRouter()
Name = Annotated[str | None, Query(max_length=256)]


@router.get("/timeline", include_in_schema=False)
async def timeline(caller: Authenticated, workspace: Name = None, sandbox: Name = None) -> Response:
    caller.require(workspace)
    state, entries, builder = caller.state, caller.cell.log_index.all(), TimelineBuilder()
    end = state.time.wall_ms / 1000
    start = entries[0].time_ms / 1000 if entries else end - 1
    names = {name: f"{row.name} ({name[:6]})" for name, row in state.replicas.items()}

    def shown(key: SandboxKey) -> bool:
        return workspace in (None, key.workspace) and sandbox in (None, key.id)

    held = (state.sandboxes[key] for keys in state.held.values() for key in keys if shown(key))
    active = list(islice((row for row in held if row.phase is Phase.ACTIVE), MAX_QUIET_SESSIONS))

    def draw() -> str:
        seen_owned: set[SandboxKey] = set()
        for entry in entries:
            if not (isinstance(event := entry.event, SandboxEvent) and shown(event.key)):
                continue
            owner = getattr(event, "replica", "")
            name = names.get(owner, owner[:6])
            if owner and event.key not in seen_owned:
                seen_owned.add(event.key)
                if not isinstance(event, SessionReserved):  # it began before the oldest event
                    builder.begin(event.key, start, "active", name, getattr(event, "epoch", None))
            builder.add(entry.time_ms / 1000, event, name)
        for row in active:
            if row.key not in seen_owned:
                builder.begin(row.key, start, "active", names[row.owned.replica], row.epoch)
        builder.end_all(end)
        summary = "Recent events only. `coordinator audit timeline` draws any period from the log."
        title = f"Ownership in cell {state.cell}"
        return render(Timeline(title, summary, builder.bars, builder.marks, unix_time=True))

    policy = f"{content_security_policy()}; frame-ancestors 'none'; base-uri 'none'"
    headers = {"content-security-policy": policy}
    return Response(await asyncio.to_thread(draw), headers=headers, media_type="text/html")
