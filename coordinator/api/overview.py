"""Serve the operator's page, and the two routes that give it data."""

from collections import Counter
from heapq import nsmallest
from importlib.resources import files
from itertools import islice, takewhile
from typing import Annotated

from fastapi import APIRouter, Query, Response

from coordinator.api.bodies import Overview, ReplicaView
from coordinator.api.service import Authenticated
from coordinator.engine.rules.rows import Replica
from coordinator.engine.rules.status import pool_status, replica_status, sandbox_status
from coordinator.protocol.enums import Cause, Phase
from coordinator.protocol.replies import SandboxStatus
from coordinator.protocol.values import SandboxKey

ROWS_SHOWN = 100
MATCHES_SHOWN = 20

router = APIRouter(tags=["operators"])


@router.get("/v1/overview")
async def overview(caller: Authenticated) -> Overview:
    """Counts for the whole cell, and the pools and replicas that most need a look."""
    caller.require(None)
    state, loads = caller.state, caller.state.index.loads
    phases: Counter[Phase] = Counter()
    waiting: Counter[Cause | None] = Counter()
    for tenant in state.index.tenants.values():
        phases.update(tenant.phases)
        waiting.update(tenant.waiting)

    def urgency(row: Replica) -> tuple[bool, str, str]:
        return row.available, row.pool, row.name

    running = [row for row in state.replicas.values() if not row.ended or loads[row.id].sessions]
    pools = [pool_status(state, name) for name in state.pools]
    return Overview(
        cell=state.cell,
        seq=caller.chain.end.seq,
        decided_ms=state.time.wall_ms,
        phases={phase.value: phases[phase] for phase in Phase},
        waiting={str(cause): number for cause, number in waiting.most_common() if number},
        pools=nsmallest(ROWS_SHOWN, pools, key=lambda pool: (pool.health == "ok", pool.name)),
        pool_count=len(pools),
        replicas=[
            ReplicaView(
                **dict(replica_status(row, len(loads[row.id].sessions))),
                lease_left_ms=max(row.deadline_ms - state.time.cell_ms, 0),
            )
            for row in nsmallest(ROWS_SHOWN, running, key=urgency)
        ],
        replica_count=len(running),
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


def _serve_file(path: str, name: str, media_type: str) -> None:
    @router.get(path, include_in_schema=False)
    async def page_file(caller: Authenticated) -> Response:
        caller.require(None)
        return Response((files(__package__) / "page" / name).read_bytes(), media_type=media_type)


_serve_file("/", "index.html", "text/html")
_serve_file("/page.css", "page.css", "text/css")
_serve_file("/page.js", "page.js", "text/javascript")
_serve_file("/icon.svg", "icon.svg", "image/svg+xml")
