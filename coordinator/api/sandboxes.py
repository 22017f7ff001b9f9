"""Routes for a workspace's sandboxes."""

from functools import partial
from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Request

from coordinator.api import bodies
from coordinator.api.log_index import cursor_after
from coordinator.api.service import Authenticated, Caller, decode_segment
from coordinator.engine.rules.rows import Sandbox
from coordinator.engine.rules.status import sandbox_status
from coordinator.errors import Fenced, InvalidInput, Refused
from coordinator.protocol import commands as c
from coordinator.protocol.codec import checked, printable
from coordinator.protocol.enums import Phase, Reason
from coordinator.protocol.labels import MAX_SELECTOR_CHARS, parse_selector
from coordinator.protocol.replies import SandboxStatus
from coordinator.protocol.values import AboutSandbox, SandboxKey
from coordinator.sdk.conditional_suspend import owners_answer

MAX_PAGE = 1000
ROWS_SCANNED_PER_PAGE = 20_000
_BODY_OPTIONAL = (c.Suspend, c.Resume)

router = APIRouter(prefix="/v1/workspaces/{workspace}/sandboxes", tags=["sandboxes"])


async def _workspace(caller: Authenticated, workspace: str) -> str:
    caller.require(decode_segment(workspace))
    return decode_segment(workspace)


Workspace = Annotated[str, Depends(_workspace)]


async def _target(name: Workspace, sandbox: str) -> AboutSandbox:
    return checked(AboutSandbox, workspace=name, sandbox=decode_segment(sandbox))


Target = Annotated[AboutSandbox, Depends(_target)]
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        pattern=r"^[!-~]{1,256}$",
        description="A repeat with the same key, within 15 minutes, gets the first outcome.",
    ),
]


def _query_of(*names: str) -> list[Any]:
    """Refuse any other parameter, or a repeat, since ignoring a guard would widen a command."""

    async def check(request: Request) -> None:
        given = [name for name, _ in request.query_params.multi_items()]
        for name in given:
            if name not in names or given.count(name) > 1:
                raise InvalidInput(f"query parameter {printable(name[:80])} is unknown or repeated")

    return [Depends(check)]


async def _send(caller: Caller, kind: Any, command_id: str | None, **fields: Any) -> SandboxStatus:
    command = checked(kind, **fields)
    status = (await caller.cell.commands.call(command, command_id, on_behalf_of=caller.key)).status
    if isinstance(command, c.Suspend) and command.if_idle_since is not None:
        read = partial(
            _send, caller, c.Inspect, None, workspace=status.workspace, sandbox=status.id
        )
        return await owners_answer(status, read, caller.service.clock, caller.service.timeout)
    return status


@router.post("", dependencies=_query_of())
async def admit(
    caller: Authenticated, name: Workspace, body: bodies.AdmitBody, key: IdempotencyKey = None
) -> SandboxStatus:
    """Start a sandbox. The workspace chooses its pool."""
    return await _send(caller, c.Admit, key, workspace=name, **body.fields())


@router.get("")
async def list_sandboxes(
    caller: Authenticated,
    name: Workspace,
    after: Annotated[str, Query(max_length=256)] = "",
    phase: Phase | None = None,
    selector: Annotated[str | None, Query(max_length=MAX_SELECTOR_CHARS)] = None,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100,
) -> bodies.SandboxPage:
    """By id, with recently deleted ones. With a filter, a page may be short and have a next."""
    start, wanted = SandboxKey(name, after), None if selector is None else parse_selector(selector)
    keys = caller.cell.log_index.keys_from(caller.state, start, inclusive=False)
    found: list[SandboxStatus] = []
    for key in islice(keys, ROWS_SCANNED_PER_PAGE):
        row, after = caller.state.sandboxes[key], key.id
        if phase in (None, row.phase) and (wanted is None or wanted.matches(dict(row.labels))):
            found.append(sandbox_status(row))
            if len(found) == limit:
                break
    cursor = str(cursor_after(caller.chain.end.seq))
    next_id = after if next(keys, None) else None
    return bodies.SandboxPage(sandboxes=found, next=next_id, cursor=cursor)


@router.get("/{sandbox}")
async def show(caller: Authenticated, target: Target) -> SandboxStatus:
    """Its phase, owner and epoch, with every command that was acknowledged before this request."""
    return sandbox_status(_row(caller, target))


@router.get("/{sandbox}/policy", dependencies=_query_of())
async def policy(caller: Authenticated, target: Target) -> bodies.PolicyView:
    """Its current policy. A byte that is not UTF-8 is shown as U+FFFD."""
    document = caller.state.policy_of(row := _row(caller, target))
    text = None if document is None else document.decode(errors="replace")
    return bodies.PolicyView(policy=text, policy_revision=row.revision.policy_revision)


def _row(caller: Caller, target: AboutSandbox) -> Sandbox:
    if (row := caller.state.find(target.key)) is None:
        raise Refused(Reason.UNKNOWN_SANDBOX, "no sandbox with this id has been admitted")
    return row


@router.delete("/{sandbox}", dependencies=_query_of(*bodies.SelectedBody.model_fields))
async def delete(
    caller: Authenticated,
    target: Target,
    query: Annotated[bodies.SelectedBody, Query()],
    body: bodies.SelectedBody | None = None,
) -> SandboxStatus:
    """End the id for good, even if it has not been admitted yet. Safe to repeat."""
    in_query, in_body = query.fields(), body.fields() if body else {}
    if both := in_query.keys() & in_body.keys():
        raise InvalidInput(f"{min(both)}: give it in the query or in the body, not in both")
    return await _send(caller, c.Delete, None, **dict(target), **in_query, **in_body)


def _add_route(
    kind: type[c.SandboxCommand], body_type: type[bodies.Body], description: str
) -> None:
    """Add `POST /{sandbox}/NAME`, which sends a `kind` with the fields of the body."""
    name, default = kind.__name__.lower(), body_type() if kind in _BODY_OPTIONAL else ...

    async def send(
        caller: Authenticated, target: Target, body: Any = default, key: IdempotencyKey = None
    ) -> SandboxStatus:
        return await _send(caller, kind, key, **dict(target), **body.fields())

    send.__annotations__["body"] = body_type  # FastAPI validates and documents the body from this
    router.post(
        f"/{{sandbox}}/{name}", name=name, description=description, dependencies=_query_of()
    )(send)


_add_route(c.Suspend, bodies.GuardBody, "Release its session.")
_add_route(c.Resume, bodies.ResumeBody, "Give it a new session.")
_add_route(
    c.Revise,
    bodies.ReviseBody,
    "Change what is given. A new policy, or an empty body, takes the next policy revision.",
)
_add_route(c.Restart, bodies.RunBody, "Retire the current generation and start this one.")
_add_route(
    c.Migrate,
    bodies.RunBody,
    "Move it, as this generation, if its workspace now binds it to another pool.",
)


@router.post("/{sandbox}/revoke", dependencies=_query_of())
async def revoke(
    caller: Authenticated, target: Target, body: bodies.RevokeBody, key: IdempotencyKey = None
) -> SandboxStatus:
    """Stop a generation for good, even if it has not started yet. Safe to repeat.

    With `current`, a repeat that has the same `Idempotency-Key` spares a later generation.
    """
    return await _send(caller, c.Revoke, key, **dict(target), **body.fields())


@router.post("/{sandbox}/verify")
async def verify(caller: Authenticated, target: Target, body: bodies.VerifyBody) -> bodies.Verdict:
    """Whether `proof`, a replica's answer to your `challenge`, is from the owner at `epoch`."""
    verifier = caller.cell.verifier
    try:
        status = await verifier.verify(target.sandbox, workspace=target.workspace, **dict(body))
    except Fenced as refusal:
        return bodies.Verdict(owner=False, why_not=str(refusal))
    return bodies.Verdict(owner=True, sandbox=status)
