"""Run one command on several sandboxes at once, and print each result."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import click

from coordinator import Authority, Config, Phase, Reason, Refused, SandboxStatus
from coordinator.cli import output
from coordinator.cli.execution import attribution, load_config, run_async
from coordinator.errors import CoordinatorError, InvalidInput, Unavailable
from coordinator.protocol.codec import checked, printable
from coordinator.protocol.values import AboutSandbox

COLUMNS = ("id", "workspace", "generation", "phase", "owner", "epoch", "policy_revision")
RATE_LIMIT_PAUSE_S = 0.25
_NOT_RUNNING = (Phase.SUSPENDED, Phase.STOPPED, Phase.DELETED)
_AGE_UNITS = (("d", 86_400), ("h", 3600), ("m", 60))

Act = Callable[..., Awaitable[SandboxStatus]]
Result = SandboxStatus | CoordinatorError


def run_for_each(
    ids: Sequence[str],
    act: Act,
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

    async def run_all() -> list[Result]:
        async with Authority.connect(config, timeout=timeout, **attribution()) as authority:
            awaited = goal if wait else None
            results = await asyncio.gather(
                *(run_one(authority, act, name, given, awaited) for name in ids)
            )
            read = [] if goal else [each for each in results if isinstance(each, SandboxStatus)]
            warn_if_stale(authority, config, read)
            return results

    with traced(config):
        results = run_async(run_all())
    for name, result in zip(ids, results, strict=True):
        if isinstance(result, CoordinatorError):
            if len(ids) == 1 or isinstance(result, InvalidInput):
                raise result
        elif result.pool is None and options.get("unseen"):
            output.note(f"{printable(name)} is not an admitted sandbox. The removal is recorded.")
    return print_results(workspace, list(zip(ids, results, strict=True)), as_list=len(ids) > 1)


async def run_one(
    authority: Authority, act: Act, name: str, given: dict[str, Any], awaited: Phase | None
) -> Result:
    accepted = False
    try:
        status, accepted = await act(authority, name, **given), True
        if awaited and status.phase not in _NOT_RUNNING:
            status = await authority.wait_for(name, awaited, workspace=given["workspace"])
    except Unavailable as error:
        later = Unavailable(error.service, f"it was accepted, but the wait failed: {error}")
        return later if accepted else error
    except CoordinatorError as error:
        return error
    return status


async def within_the_rate(send: Callable[[], Awaitable[SandboxStatus]]) -> SandboxStatus:
    """Send a command, and again for as long as it is over its workspace's rate."""
    while True:
        try:
            return await send()
        except Refused as refusal:
            if refusal.reason != Reason.RATE_LIMITED:
                raise
        await asyncio.sleep(RATE_LIMIT_PAUSE_S)


def print_results(workspace: str, results: list[tuple[str, Result]], as_list: bool) -> int:
    """Print the statuses and the failures, and return the exit code."""
    failures = {name: each for name, each in results if isinstance(each, CoordinatorError)}
    rows = [
        each.model_dump(mode="json")
        if isinstance(each, SandboxStatus)
        else {"id": name, "workspace": workspace, **output.describe(each)}
        for name, each in results
    ]
    output.note_failures(failures)
    print_statuses(rows, as_list)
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
        row["age"] = row["since_ms"] and _age(time.time() - row["since_ms"] / 1000)
        row["labels"] = ",".join(map("=".join, row["labels"].items())) or None
        row["idle"] = row["idle_since_ms"] and _age(time.time() - row["idle_since_ms"] / 1000)
        if row["suspend_advised"]:
            row["idle"] += " (suspend advised)"
    rare = [name for name in ("idle", "labels", "message") if any(row[name] for row in shown)]
    if shown or not rows:
        output.print_table([*COLUMNS, "pool", "receipts", "age", "reason", *rare], shown)


def _age(seconds: float) -> str:
    for unit, length_s in _AGE_UNITS:
        if seconds >= 2 * length_s:
            return f"{seconds // length_s:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def traced(config: Config) -> AbstractContextManager[None]:
    if config.telemetry.otlp_endpoint is None:
        return nullcontext()  # the exporters are slow to import
    from coordinator.telemetry.export import exporting

    return exporting(config.telemetry, "cli")
