"""Routes for a workspace's sandboxes."""

from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query

from coordinator.api import shapes as s
from coordinator.api.journal import cursor_after
from coordinator.api.service import Caller, Who, text
from coordinator.engine.rules.status import sandbox_status
from coordinator.errors import Fenced, Refused
from coordinator.protocol import commands as c
from coordinator.protocol.codec import checked
from coordinator.protocol.enums import Phase, Reason
from coordinator.protocol.replies import SandboxStatus
from coordinator.protocol.values import AboutSandbox, SandboxKey

MAX_PAGE = 1000
ROWS_SCANNED_PER_PAGE = 20_000

router = APIRouter(prefix="/v1/workspaces/{workspace}/sandboxes", tags=["sandboxes"])


async def _workspace(who: Who, workspace: str) -> str:
    who.require(text(workspace))
    return text(workspace)


Workspace = Annotated[str, Depends(_workspace)]


async def _target(name: Workspace, sandbox: str) -> AboutSandbox:
    return checked(AboutSandbox, workspace=name, sandbox=text(sandbox))


Target = Annotated[AboutSandbox, Depends(_target)]
Once = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        pattern=r"^[!-~]{1,256}$",
        description="A repeat with the same key, within 15 minutes, gets the first outcome.",
    ),
]


async def _send(who: Caller, kind: Any, once: str | None, **fields: Any) -> SandboxStatus:
    reply = await who.service.channel.call(checked(kind, **fields), once, on_behalf_of=who.key)
    if reply.sandbox is None:
        raise RuntimeError("the cell accepted a sandbox command and sent no status")
    return reply.sandbox


@router.post("")
async def admit(who: Who, name: Workspace, body: s.AdmitBody, once: Once = None) -> SandboxStatus:
    """Start a sandbox. The workspace chooses its pool."""
    return await _send(who, c.Admit, once, workspace=name, **body.fields())


@router.get("")
async def list_sandboxes(
    who: Who,
    name: Workspace,
    after: Annotated[str, Query(max_length=256)] = "",
    phase: Phase | None = None,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100,
) -> s.SandboxPage:
    """By id, deleted ones included. With `phase`, a page may be short and still have a next."""
    keys = who.service.journal.keys_from(who.state, SandboxKey(name, after), inclusive=False)
    found: list[SandboxStatus] = []
    for key in islice(keys, ROWS_SCANNED_PER_PAGE):
        row, after = who.state.sandboxes[key], key.id
        if phase in (None, row.phase):
            found.append(sandbox_status(row))
            if len(found) == limit:
                break
    cursor = str(cursor_after(who.chain.end.seq))
    return s.SandboxPage(sandboxes=found, next=after if next(keys, None) else None, cursor=cursor)


@router.get("/{sandbox}")
async def show(who: Who, target: Target) -> SandboxStatus:
    """Its phase, owner and epoch, with every command that was acknowledged before this request."""
    if (row := who.state.sandboxes.get(target.key)) is None:
        raise Refused(Reason.UNKNOWN_SANDBOX, "no sandbox with this id has been admitted")
    return sandbox_status(row)


@router.delete("/{sandbox}")
async def delete(who: Who, target: Target) -> SandboxStatus:
    """End the id for good, even if it has not been admitted yet. Safe to repeat."""
    return await _send(who, c.Delete, None, **dict(target))


@router.post("/{sandbox}/suspend")
async def suspend(
    who: Who, target: Target, body: s.GuardBody = s.GuardBody(), once: Once = None
) -> SandboxStatus:
    """Release its session."""
    return await _send(who, c.Suspend, once, **dict(target), **body.fields())


@router.post("/{sandbox}/resume")
async def resume(
    who: Who, target: Target, body: s.ResumeBody = s.ResumeBody(), once: Once = None
) -> SandboxStatus:
    """Give it a new session."""
    return await _send(who, c.Resume, once, **dict(target), **body.fields())


@router.post("/{sandbox}/revise")
async def revise(who: Who, target: Target, body: s.ReviseBody, once: Once = None) -> SandboxStatus:
    """Change what is given. A new policy, or an empty body, takes the next policy revision."""
    return await _send(who, c.Revise, once, **dict(target), **body.fields())


@router.post("/{sandbox}/restart")
async def restart(who: Who, target: Target, body: s.RunBody, once: Once = None) -> SandboxStatus:
    """Retire the current generation and start this one."""
    return await _send(who, c.Restart, once, **dict(target), **body.fields())


@router.post("/{sandbox}/migrate")
async def migrate(who: Who, target: Target, body: s.RunBody, once: Once = None) -> SandboxStatus:
    """Move it, as this generation, if its workspace now binds it to another pool."""
    return await _send(who, c.Migrate, once, **dict(target), **body.fields())


@router.post("/{sandbox}/revoke")
async def revoke(who: Who, target: Target, body: s.RevokeBody) -> SandboxStatus:
    """Stop that generation for good, even if it has not started yet. Safe to repeat."""
    return await _send(who, c.Revoke, None, **dict(target), **body.fields())


@router.post("/{sandbox}/verify")
async def verify(who: Who, target: Target, body: s.VerifyBody) -> s.Verdict:
    """Whether `proof`, a replica's answer to your `challenge`, is from the owner at `epoch`."""
    verifier = who.service.verifier
    try:
        status = await verifier.verify(target.sandbox, workspace=target.workspace, **dict(body))
    except Fenced as refusal:
        return s.Verdict(owner=False, why_not=str(refusal))
    return s.Verdict(owner=True, sandbox=status)
