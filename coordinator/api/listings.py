"""Routes that list a whole cell's sandboxes, replicas, pools and workspaces, for operators."""

import asyncio
from collections.abc import Callable, Iterable
from heapq import nsmallest
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from coordinator.api.bodies import Listing, PoolView, ReplicaView, SandboxView, WorkspaceView
from coordinator.api.service import Authenticated, Caller
from coordinator.api.views import Views
from coordinator.engine.rules.rows import Sandbox
from coordinator.protocol.enums import Cause, Phase
from coordinator.protocol.events import SessionReleased
from coordinator.protocol.values import SandboxKey

ROWS_SHOWN = 100
ROWS_AT_ONCE = 5000
"""Other requests are served between each so many."""

router = APIRouter(prefix="/v1", tags=["operators"])
Name = Annotated[str | None, Query(max_length=256)]
_Text = Annotated[str | None, Field(max_length=513)]


class SandboxFilter(BaseModel):
    workspace: _Text = None
    sandbox: _Text = None
    q: _Text = Field(None, description="The start of its id, or of WORKSPACE/ID.")
    pool: _Text = None
    replica: _Text = Field(None, description="Its owner's id.")
    former_replica: _Text = Field(None, description="It lately had to leave this replica.")
    phase: list[Phase] = Field([], max_length=len(Phase))
    reason: Cause | None = None
    frozen: bool = Field(False, description="It should be running, and may not be.")
    in_sandbox_quota: bool = Field(False, description="It was admitted, and is not deleted.")
    in_session_quota: bool = Field(False, description="It has a session, or is recovering.")
    after: _Text = Field(None, description="A page's `next`.")

    def tests(self, caller: Caller) -> list[Callable[[Sandbox], object]]:
        views, q, phases = Views(caller), self.q or "", set(self.phase)
        left = _keys_that_left(caller, self.former_replica) if self.former_replica else set()

        def is_frozen(row: Sandbox) -> bool:
            standing = views.standings.at(row.key, views.now_ms)
            return standing is not None and standing.kind == "frozen"

        tests: list[tuple[object, Callable[[Sandbox], object]]] = [
            (self.workspace, lambda row: row.key.workspace == self.workspace),
            (self.sandbox, lambda row: row.key.id == self.sandbox),
            (q, lambda row: row.key.id.startswith(q)),
            (self.pool, lambda row: row.admission and row.admission.pool == self.pool),
            (self.replica, lambda row: row.session and row.session.replica == self.replica),
            (self.former_replica, lambda row: row.key in left),
            (phases, lambda row: row.phase in phases),
            (self.reason, lambda row: row.reason is self.reason),
            (self.in_session_quota or self.frozen, lambda row: row.session or row.recovering),
            (self.frozen, is_frozen),
            (self.in_sandbox_quota, lambda row: row.admission and row.goal is not Phase.DELETED),
        ]
        if "/" in q:
            tests[2] = q, lambda row: row.key.id.startswith(q) or "/".join(row.key).startswith(q)
        return [test for is_asked, test in tests if is_asked]


def _keys_that_left(caller: Caller, replica: str) -> set[SandboxKey]:
    events = (each.event for each in caller.cell.log_index.all())
    ended = (each for each in events if isinstance(each, SessionReleased))
    return {each.key for each in ended if each.replica == replica and each.recover_by_ms}


@router.get("/sandboxes")
async def find_sandboxes(
    caller: Authenticated, wanted: Annotated[SandboxFilter, Query()]
) -> Listing[SandboxView]:
    """The sandboxes of any workspace that match, and how many do. It reads every row."""
    caller.require(None)
    state, found = caller.state, list[SandboxKey]()
    if wanted.workspace and wanted.sandbox:
        rows = [*filter(None, [state.find(SandboxKey(wanted.workspace, wanted.sandbox))])]
    elif wanted.replica:
        rows = [state.sandboxes[key] for key in state.held.get(wanted.replica, ())]
    else:
        rows = list(state.sandboxes.values())
    tests, total = wanted.tests(caller), 0
    after = tuple((wanted.after or "").split(" ", 1))  # no id has a space
    for start in range(0, len(rows), ROWS_AT_ONCE):
        some: Iterable[Sandbox] = rows[start : start + ROWS_AT_ONCE]
        for test in tests:
            some = filter(test, some)
        total += len(keys := [row.key for row in some])
        found = nsmallest(ROWS_SHOWN + 1, [*found, *(key for key in keys if key > after)])
        await asyncio.sleep(0)
    views, shown = Views(caller), filter(None, map(caller.state.find, found[:ROWS_SHOWN]))
    more = " ".join(found[-2]) if len(found) > ROWS_SHOWN else None
    return Listing(items=[*map(views.sandbox, shown)], total=total, next=more)


@router.get("/replicas")
async def list_replicas(
    caller: Authenticated, only: Name = None, pool: Name = None, after: Name = None
) -> Listing[ReplicaView]:
    """By id, with the last 256 that have ended."""
    caller.require(None)
    rows, views = caller.state.replicas, Views(caller)
    ids = [name for name, row in rows.items() if pool in (None, row.pool)]
    return _page(ids, only, after, lambda name: views.replica(rows[name]))


@router.get("/pools")
async def list_pools(
    caller: Authenticated, only: Name = None, after: Name = None
) -> Listing[PoolView]:
    """By name."""
    caller.require(None)
    return _page(caller.state.pools, only, after, Views(caller).pool)


@router.get("/workspaces")
async def list_workspaces(
    caller: Authenticated, only: Name = None, pool: Name = None, after: Name = None
) -> Listing[WorkspaceView]:
    """By id, each with its use of its quota."""
    caller.require(None)
    rows = caller.state.workspaces.items()
    ids = [name for name, row in rows if pool in (None, row.terms.pool, row.canary_pool or "")]
    return _page(ids, only, after, Views(caller).workspace)


def _page(
    ids: Iterable[str], only: str | None, after: str | None, view: Callable[[str], Any]
) -> Listing[Any]:
    matching = [each for each in ids if only in (None, each)]
    first = nsmallest(ROWS_SHOWN + 1, (each for each in matching if each > (after or "")))
    more = first[-2] if len(first) > ROWS_SHOWN else None
    return Listing(items=[*map(view, first[:ROWS_SHOWN])], total=len(matching), next=more)
