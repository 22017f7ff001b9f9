"""Run one command on every sandbox that a selector matches.

The list comes from Redis, which is not trusted, so each command carries the selector and the cell
checks it. Each command changes nothing if it has already been applied, so a run that was cut short
can be repeated.
"""

import asyncio
from collections.abc import Collection
from typing import Any

from coordinator import (
    Authority,
    Config,
    InvalidInput,
    Phase,
    Reason,
    Refused,
    SandboxStatus,
    Unavailable,
    WaitTimedOut,
)
from coordinator.cli import output
from coordinator.cli.execution import attribution, load_config, run_async
from coordinator.cli.per_sandbox import (
    Act,
    Result,
    print_results,
    run_one,
    traced,
    warn_if_stale,
    within_the_rate,
)

MOST_AT_ONCE = 256
POLICY_BYTES_AT_ONCE = 4 * 1024 * 1024
_CHANGED_SINCE_LISTED = (Reason.NOT_SELECTED, Reason.SANDBOX_DELETED, Reason.GENERATION_RETIRED)
_STOPS_THE_RUN = (Reason.POLICY_REJECTED, Reason.UNKNOWN_FORMAT, Reason.OUT_OF_SCOPE)


async def listed(
    authority: Authority, config: Config, workspace: str | None, selector: str | None
) -> list[SandboxStatus]:
    statuses = await authority.sandboxes(workspace=workspace, selector=selector)
    if not statuses and workspace is not None:  # a misspelt workspace must not look empty
        await authority._cells.require(workspace)
    warn_if_stale(authority, config, statuses)
    return statuses


def run_for_selected(
    act: Act,
    goal: Phase,
    left_alone: Collection[Phase],
    *,
    dry_run: bool,
    timeout: float,
    wait: bool,
    **options: Any,
) -> int:
    """Call `act` for each match whose phase is not in `left_alone`, and return the exit code."""
    config = load_config()
    given = {name: value for name, value in options.items() if value is not None}
    workspace = given.setdefault("workspace", config.workspace)

    async def run() -> tuple[int, dict[str, Result]]:
        async with Authority.connect(config, timeout=timeout, **attribution()) as authority:
            statuses = await listed(authority, config, workspace, given["selector"])
            matches = {s.id: s for s in statuses if s.pool and s.phase not in left_alone}
            if dry_run:
                return len(matches), dict(matches)
            return len(matches), await _run_all(
                authority, act, matches, given, goal if wait else None
            )

    with traced(config):
        total, results = run_async(run())
    kept = [(name, each) for name, each in sorted(results.items()) if not _has_changed(each)]
    code = print_results(workspace, kept, as_list=True)
    if dry_run:
        output.note(f"{total:,} sandboxes match. Nothing was changed.")
    else:
        done = sum(isinstance(each, SandboxStatus) for _, each in kept)
        output.note(f"Done for {done:,} of the {total:,} sandboxes that match.")
    if len(results) < total:
        output.note(f"It stopped early, with {total - len(results):,} not tried.")
    return code


async def _run_all(
    authority: Authority,
    act: Act,
    names: Collection[str],
    given: dict[str, Any],
    goal: Phase | None,
) -> dict[str, Result]:
    """Stop at a failure that the rest would meet too, so that a bad policy reaches only a few.

    A wait that times out keeps its place among those at once, for the same reason.
    """
    results: dict[str, Result] = {}
    waiting, stopped = iter(names), asyncio.Event()

    async def paced(client: Authority, name: str, **fields: Any) -> SandboxStatus:
        return await within_the_rate(lambda: act(client, name, **fields))

    async def work() -> None:
        while not stopped.is_set() and (name := next(waiting, None)) is not None:
            result = results[name] = await run_one(authority, paced, name, given, goal)
            refused = isinstance(result, Refused) and result.reason in _STOPS_THE_RUN
            if refused or isinstance(result, Unavailable | InvalidInput):
                stopped.set()
            update(len(results))
            if isinstance(result, WaitTimedOut):  # its owner may yet reject the policy
                return

    at_once = min(MOST_AT_ONCE, POLICY_BYTES_AT_ONCE // (len(given.get("policy", b"")) or 1))
    with output.progress("Sandboxes", len(names)) as update:
        try:
            await asyncio.gather(*(work() for _ in range(at_once)))
        except asyncio.CancelledError:
            output.note(
                f"{len(results):,} of {len(names):,} were answered. Run it again for the rest."
            )
            raise
    if invalid := next((each for each in results.values() if isinstance(each, InvalidInput)), None):
        raise invalid
    return results


def _has_changed(result: Result) -> bool:
    return isinstance(result, Refused) and result.reason in _CHANGED_SINCE_LISTED
