"""Run one command on several sandboxes at once, and print each result."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import click

from coordinator import Authority, Config, Phase, SandboxStatus
from coordinator.cli import output
from coordinator.cli.execution import load_config, run_async
from coordinator.errors import CoordinatorError, InvalidInput, Unavailable
from coordinator.protocol.codec import checked, printable
from coordinator.protocol.values import AboutSandbox

COLUMNS = ("id", "workspace", "generation", "phase", "owner", "epoch", "policy_revision")
_NOT_RUNNING = (Phase.SUSPENDED, Phase.STOPPED, Phase.DELETED)


def run_for_each(
    ids: Sequence[str],
    act: Callable[..., Awaitable[SandboxStatus]],
    goal: Phase | None,
    *,
    timeout: float,
    wait: bool = False,
    **options: Any,
) -> int:
    """Call `act` for each id, print the results, and return the exit code.

    One id's failure does not hide the others' results. `goal` is the phase that --wait waits for,
    or None if the command only reads.
    """
    if options.get("command_id") is not None and len(ids) > 1:
        raise click.UsageError("--command-id names one command, so it takes one ID.")
    config = load_config()
    given = {name: value for name, value in options.items() if value is not None}
    workspace = given.setdefault("workspace", config.workspace)
    for name in ids:  # one bad id stops them all, before any is sent
        try:
            checked(AboutSandbox, workspace=workspace, sandbox=name)
        except InvalidInput as error:
            raise InvalidInput(f"{printable(name[:300])!r}: {error}") from None

    async def run_one(authority: Authority, name: str) -> SandboxStatus | CoordinatorError:
        accepted = False
        try:
            status, accepted = await act(authority, name, **given), True
            if wait and goal and status.phase not in _NOT_RUNNING:
                status = await authority.wait_for(name, goal, workspace=workspace)
        except Unavailable as error:
            later = Unavailable(error.service, f"it was accepted, but the wait failed: {error}")
            return later if accepted else error
        except CoordinatorError as error:
            return error
        warn_if_stale(authority, config, [] if goal else [status])
        return status

    async def run_all() -> list[SandboxStatus | CoordinatorError]:
        async with Authority.connect(config, timeout=timeout) as authority:
            return await asyncio.gather(*(run_one(authority, name) for name in ids))

    rows, failures = [], {}
    with _traced(config):
        results = run_async(run_all())
    for name, result in zip(ids, results, strict=True):
        if isinstance(result, SandboxStatus):
            rows.append(result.model_dump(mode="json"))
            if result.pool is None and options.get("unseen"):
                output.note(
                    f"{printable(name)} is not an admitted sandbox. The removal is recorded."
                )
        elif len(ids) == 1 or isinstance(result, InvalidInput):
            raise result
        else:
            failures[name] = result
            rows.append({"id": name, "workspace": workspace, **output.describe(result)})
    output.note_failures(failures)
    print_statuses(rows, as_list=len(ids) > 1)
    return max(map(output.exit_code, failures.values()), default=0)


def warn_if_stale(authority: Authority, config: Config, statuses: list[SandboxStatus]) -> None:
    """Warn if the statuses show owners but the cell has decided nothing for a whole lease.

    While any session runs, a working leader writes a batch at every heartbeat.
    """
    decided_ms = max(cell.statuses.decided_ms for cell in authority._cells.all)
    age_ms = time.time() * 1000 - decided_ms
    if decided_ms and age_ms > config.timing.lease_ms and any(s.owner for s in statuses):
        quiet = f"the cell has decided nothing for {age_ms / 1000:.0f} s"
        output.note(f"Warning: {quiet}, so its leases have lapsed. Are Kafka and a worker up?")


def print_statuses(rows: list[dict[str, Any]], as_list: bool) -> None:
    if output.wants_json():
        output.print_json(rows if as_list else rows[0])
        return
    shown = [row for row in rows if "error" not in row]
    for row in shown:
        row["receipts"] = row["pool"] and ("waived" if row["receipts_waived"] else "required")
        if row["recovering"]:
            row["reason"] = f"recovering: {row['reason']}" if row["reason"] else "recovering"
    if shown or not rows:
        output.print_table([*COLUMNS, "pool", "receipts", "reason"], shown)


def _traced(config: Config) -> AbstractContextManager[None]:
    if config.telemetry.otlp_endpoint is None:
        return nullcontext()  # the exporters are slow to import
    from coordinator.telemetry.export import exporting

    return exporting(config.telemetry, "cli")
