"""Revoke or delete one sandbox, and without --unseen refuse to record a mistyped name.

From level 2 the cell checks the name as it decides, so a removal takes one step on its own lane. A
cell at level 1 cannot, so there the name is looked up first.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from coordinator import Authority, Reason, Refused, SandboxStatus, Unavailable
from coordinator.cli.base import UNSEEN_HINT
from coordinator.protocol.codec import printable
from coordinator.sdk.authority import FIRST_GENERATION

LOOKUP_S = 1.0
AT_LEVEL_1 = (Reason.UNKNOWN_FORMAT, Reason.MALFORMED)
"""How this release's leader, and the first release's, refuse a field of level 2."""


async def revoke(
    authority: Authority,
    name: str,
    workspace: str,
    unseen: bool,
    generation: str | None = None,
    command_id: str | None = None,
) -> SandboxStatus:
    if generation is None or not unseen:
        try:
            one_step = authority.revoke(
                name,
                generation=generation,
                if_admitted=generation is not None,
                workspace=workspace,
                command_id=command_id,
            )
            if status := await _unless_at_level_1(one_step, workspace):
                return status
            generation = await _admitted_generation(authority, name, workspace, generation)
        except Refused as refusal:
            if not (unseen and refusal.reason == Reason.UNKNOWN_SANDBOX):
                raise
            generation = FIRST_GENERATION
    status = await authority.revoke(name, generation=generation, workspace=workspace)
    if status.generation not in (None, generation):
        raise Refused(
            Reason.WRONG_GENERATION,
            f"generation {generation} can now never run, but the current one is "
            f"{status.generation}, and it is still {status.phase}",
        )
    return status


async def delete(authority: Authority, name: str, workspace: str, unseen: bool) -> SandboxStatus:
    if not unseen:
        one_step = authority.delete(name, if_admitted=True, workspace=workspace)
        if status := await _unless_at_level_1(one_step, workspace):
            return status
        if await _generation_in_redis(authority, name, workspace) is None:
            await _admitted_generation(authority, name, workspace, None)
    return await authority.delete(name, workspace=workspace)


async def _unless_at_level_1(
    removal: Awaitable[SandboxStatus], workspace: str
) -> SandboxStatus | None:
    try:
        return await removal
    except Refused as refusal:
        if refusal.reason in AT_LEVEL_1:
            return None
        if refusal.reason == Reason.UNKNOWN_SANDBOX:
            raise _never_admitted(workspace) from None
        if refusal.reason == Reason.WRONG_GENERATION:
            raise Refused(refusal.reason, f"{refusal.detail}; {UNSEEN_HINT}") from None
        raise


async def _admitted_generation(
    authority: Authority, name: str, workspace: str, expected: str | None
) -> str:
    """Return the current generation. Raise `Refused` if there is none, or it is not `expected`."""
    # Redis can confirm a name, but a stale copy could name an old generation as the current one.
    if expected and expected == await _generation_in_redis(authority, name, workspace):
        return expected
    status = await _unless_at_level_1(authority.inspect(name, workspace=workspace), workspace)
    if status is None or status.pool is None or status.generation is None:
        raise _never_admitted(workspace)
    if expected not in (None, status.generation):
        detail = f"the current generation is {status.generation}, so nothing was changed"
        raise Refused(Reason.WRONG_GENERATION, f"{detail}; {UNSEEN_HINT}")
    return status.generation


async def _generation_in_redis(authority: Authority, name: str, workspace: str) -> str | None:
    with suppress(Unavailable, TimeoutError):
        async with asyncio.timeout(LOOKUP_S):
            known = await authority.lookup(name, workspace=workspace)
        return known.generation if known and known.pool else None
    return None


def _never_admitted(workspace: str) -> Refused:
    detail = f"workspace {printable(workspace)} has no sandbox with this id, so nothing was changed"
    return Refused(Reason.UNKNOWN_SANDBOX, f"{detail}; {UNSEEN_HINT}")
