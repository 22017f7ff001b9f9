"""`coordinator workspace migrate` and `rollback`.

The operator binds the sandboxes to their pools. Only their authority can start the new generations,
so moving them takes its key too.
"""

import asyncio
import secrets
from typing import Any

import click

from coordinator import Authority, CoordinatorError, Operator, Phase, Reason, Refused, SandboxStatus
from coordinator.cli import output
from coordinator.cli.base import Command, attribution_options, combine
from coordinator.cli.execution import (
    attribution,
    config_for_workspace,
    run_async,
    timeout_option,
)
from coordinator.cli.per_sandbox import within_the_rate
from coordinator.config import Config
from coordinator.engine.rules.rows import bucket_of
from coordinator.errors import InvalidInput

migration_options = combine(
    click.argument("name", metavar="ID"),
    click.option("--batch", type=click.IntRange(1, 1024), default=16, help="Moved at once."),
    click.option("--bind-only", is_flag=True, help="Leave the moving to the workspace's gateway."),
    click.option(
        "--runtimes-follow",
        is_flag=True,
        help="The gateway watches for new generations and restarts their runtimes.",
    ),
    attribution_options,
    timeout_option,
)


@click.command(cls=Command)
@click.option("--to", "pool", required=True, help="The canary pool.")
@click.option("--percent", type=click.IntRange(1, 100), required=True, help="The share to move.")
@migration_options
def migrate(pool: str, percent: int, **options: Any) -> int:
    """Move a share of a workspace to another pool, each as a new generation.

    It first checks that the pool has room, and stops at the first batch that fails. To
    finish, migrate 100 percent and then declare the new pool as the workspace's own.
    """
    config = config_for_workspace(options["name"], options["timeout"])
    return run_async(_rebind(config, pool, percent, **options))


@click.command(cls=Command)
@migration_options
def rollback(**options: Any) -> int:
    """Move every sandbox of a workspace to its own pool, each as a new generation.

    It first checks that the pool has room.
    """
    config = config_for_workspace(options["name"], options["timeout"])
    return run_async(_rebind(config, None, 0, **options))


async def _rebind(
    config: Config,
    canary: str | None,
    percent: int,
    *,
    name: str,
    batch: int,
    bind_only: bool,
    runtimes_follow: bool,
    timeout: float,
) -> int:
    config = config.model_copy(update={"workspace": name})
    async with Operator.connect(config, timeout=timeout, **attribution()) as operator:
        if bind_only:
            await operator.set_canary(name, canary, percent)
            output.done(f"Workspace {name} is bound. Its gateway moves each sandbox.", moved=0)
            return 0
        async with Authority.connect(config, timeout=timeout, **attribution()) as authority:
            await authority._cells.require(name)  # before anything is changed
            fenced = (s for s in await authority.sandboxes() if s.owner and not s.receipts_waived)
            if not runtimes_follow and next(fenced, None):
                raise InvalidInput(
                    "a runtime's fence accepts only its own generation, so these sandboxes must be "
                    "restarted by their gateway: pass --bind-only or --runtimes-follow"
                )
            await operator.set_canary(name, canary, percent)
            [own] = [w.pool for w in (await operator.describe()).workspaces if w.id == name]
            misplaced = [
                status
                for status in await authority.sandboxes()
                if status.phase not in (Phase.STOPPED, Phase.DELETED)
                and status.pool != (canary if bucket_of(status.id) < percent else own)
            ]
            return await _move_all(authority, misplaced, batch)


async def _move_all(authority: Authority, misplaced: list[SandboxStatus], batch: int) -> int:
    moved, failures = 0, dict[str, CoordinatorError]()

    async def move(status: SandboxStatus) -> None:
        nonlocal moved
        try:
            await _move(authority, status)
            moved += 1
        except CoordinatorError as error:
            failures[status.id] = error

    with output.progress("Moving", len(misplaced)) as update:
        for start in range(0, len(misplaced), batch):
            await asyncio.gather(*map(move, misplaced[start : start + batch]))
            update(moved)
            if failures:
                break
    output.note_failures(failures)
    failed = [{"id": name, **output.describe(error)} for name, error in failures.items()]
    summary = f"Moved {moved} of {len(misplaced)} sandboxes."
    output.done(summary, ok=not failures, moved=moved, total=len(misplaced), failed=failed)
    return max(map(output.exit_code, failures.values()), default=0)


async def _move(authority: Authority, before: SandboxStatus) -> None:
    generation = secrets.token_hex(6)
    try:
        status = await within_the_rate(lambda: authority.migrate(before.id, generation=generation))
    except Refused as refusal:
        if refusal.reason in (Reason.GENERATION_RETIRED, Reason.SANDBOX_DELETED):
            return  # it has ended since it was listed
        raise
    if before.phase is Phase.ACTIVE and status.phase is not Phase.SUSPENDED:
        await authority.wait_for(before.id, Phase.ACTIVE)
