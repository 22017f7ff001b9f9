"""The limits on what a tenant can store, and a revocation past them, on real servers."""

import asyncio

import pytest

from coordinator import Refused
from tests.real.conftest import until


async def test_a_tenant_at_every_limit_can_still_revoke_and_lists_come_in_pages(deploy):
    async with deploy(timing={"deleted_ms": 500}) as cell:
        authority = cell.authority
        await cell.add_replica("a")
        behind = (await authority.admit("gone")).version
        await authority.delete("gone")
        await authority.admit("box", policy=b"1" * 10)

        async def compacted():
            return await authority.lookup("gone") is None

        await until(compacted)
        with pytest.raises(Refused, match="list the sandboxes again"):
            await anext(authority.watch(after=behind))
        assert [status.id for status in await authority.sandboxes()] == ["box"]
        with pytest.raises(Refused, match="sandbox_deleted"):
            await authority.admit("gone")

        quota = {"unseen_removals": 2, "policy_bytes": 15}
        many = {f"p{number}": {} for number in range(1100)}
        await cell.declare(workspaces={"default": {"quota": quota}}, pools=many)
        assert {pool.name for pool in (await cell.operator.describe()).pools} == {"default", *many}
        await authority.delete("never")
        await authority.revoke("not-yet", generation="1")
        with pytest.raises(Refused, match=r"quota\.unseen_removals"):
            await authority.delete("one-more")
        with pytest.raises(Refused, match=r"quota\.policy_bytes"):
            await authority.admit("second", policy=b"2" * 10)

        await cell.active("box")
        await cell.declare(workspaces={"default": {"quota": quota | {"commands_per_second": 1}}})
        flood = [authority.revise("box", auth_epoch=1) for _ in range(500)]
        *answers, revoked = await asyncio.gather(
            *flood, authority.revoke("box"), return_exceptions=True
        )
        assert sum(getattr(each, "reason", "") == "rate_limited" for each in answers) > 400
        assert (revoked.generation, revoked.reason) == ("1", "revoked")
        assert (await authority.wait_for("box", "stopped")).owner is None
