"""Serve the operator's page, and the routes that sum a cell up."""

import asyncio
from collections import Counter
from heapq import nsmallest
from importlib.resources import files
from itertools import islice, takewhile
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from coordinator.api.bodies import CellHealth, Overview
from coordinator.api.listings import ROWS_SHOWN
from coordinator.api.service import Authenticated, Caller
from coordinator.api.views import Views
from coordinator.engine.rules.rows import Replica
from coordinator.engine.rules.status import sandbox_status
from coordinator.errors import Refused, Unavailable
from coordinator.protocol.commands import Describe
from coordinator.protocol.enums import Cause, Phase, ReplicaState
from coordinator.protocol.replies import SandboxStatus
from coordinator.protocol.values import SandboxKey

MATCHES_SHOWN = 20
ENDED_LISTED_MS = 60 * 60 * 1000
QUIET_S, PROBE_S = 3.0, 3.0
"""When the log has been quiet for so long, a worker has so long to answer."""
_SCRIPTS = ("page", "views", "history", "usage", "dom")
PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
    **{f"/{x}.js": (f"{x}.js", "text/javascript") for x in _SCRIPTS},
}
_LOST = (ReplicaState.EXPIRED, ReplicaState.DEAD, ReplicaState.EVICTED)

router = APIRouter(tags=["operators"])


@router.get("/v1/health")
async def cell_health(caller: Authenticated) -> CellHealth:
    """Whether a worker leads the cell. It is a 503 if the log cannot be read."""
    caller.require(None)
    follower = caller.cell.follower
    problem = None
    if follower.quiet_s >= QUIET_S and not await _a_worker_answers(caller):
        problem = "no worker of the cell answers, so nothing is decided and no lease is renewed"
    return CellHealth(
        cell=caller.state.cell,
        problem=problem,
        seq=caller.chain.end.seq,
        decided_ms=caller.state.time.wall_ms,
        now_ms=follower.wall_ms(),
    )


async def _a_worker_answers(caller: Caller) -> bool:
    """A leader refuses the API's own commands, logs nothing of that, and answers after a batch."""
    try:
        async with asyncio.timeout(PROBE_S):
            await caller.cell.commands.call(Describe())
    except Refused:
        return True
    except (TimeoutError, Unavailable):
        pass
    return caller.cell.follower.quiet_s < QUIET_S


@router.get("/v1/overview")
async def overview(caller: Authenticated) -> Overview:
    """Counts for the whole cell, and the pools and replicas that most need a look."""
    caller.require(None)
    state, views = caller.state, Views(caller)
    phases: Counter[Phase] = Counter()
    waiting: Counter[Cause | None] = Counter()
    for tenant in state.index.tenants.values():
        phases.update(tenant.phases)
        waiting.update(tenant.waiting)

    def is_listed(row: Replica) -> bool:
        is_recent = views.standings.lease_ends_ms(row.id) > views.now_ms - ENDED_LISTED_MS
        return not row.ended or bool(state.held[row.id]) or (row.ended in _LOST and is_recent)

    replicas = list(filter(is_listed, state.replicas.values()))
    first = nsmallest(ROWS_SHOWN, replicas, key=lambda row: (row.available, row.pool, row.name))
    pools = [views.pool(name) for name in state.pools]
    return Overview(
        cell=state.cell,
        seq=caller.chain.end.seq,
        decided_ms=state.time.wall_ms,
        phases={phase.value: phases[phase] for phase in Phase},
        frozen=views.standings.frozen_at(views.now_ms),
        waiting={str(cause): number for cause, number in waiting.most_common() if number},
        pools=nsmallest(ROWS_SHOWN, pools, key=lambda pool: (pool.health == "ok", pool.name)),
        pool_count=len(pools),
        replicas=[views.replica(row) for row in first],
        replica_count=len(replicas),
    )


@router.get("/v1/search")
async def search(
    caller: Authenticated, q: Annotated[str, Query(max_length=256)]
) -> list[SandboxStatus]:
    """Sandboxes whose id starts with `q`, in the caller's workspaces."""
    state, found = caller.state, list[SandboxKey]()
    for workspace in filter(caller.may_read, state.workspaces):
        keys = caller.cell.log_index.keys_from(state, SandboxKey(workspace, q), inclusive=True)
        found += islice(takewhile(lambda key: key.id.startswith(q), keys), MATCHES_SHOWN)
    best = nsmallest(MATCHES_SHOWN, found, key=lambda key: (key.id, key.workspace))
    return [sandbox_status(state.sandboxes[key]) for key in best]


async def page_file(request: Request) -> Response:
    """These hold no data, so they are served also while no token can be checked."""
    if caller := request.scope.get("caller"):
        caller.require(None)
    name, media_type = PAGE_FILES[request.scope["path"]]
    return Response((files(__package__) / "page" / name).read_bytes(), media_type=media_type)


for _path in PAGE_FILES:
    router.add_api_route(_path, page_file, include_in_schema=False)
