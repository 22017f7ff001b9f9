"""`coordinator sandbox requests`, which reads the proxy's decision records."""

import sys
from typing import TYPE_CHECKING

import click

from coordinator import Reason, Refused
from coordinator.cli import output
from coordinator.cli.base import Command, combine
from coordinator.cli.execution import load_config, run_async
from coordinator.cli.params import since_option, workspace_option
from coordinator.cli.sandbox_queries import id_argument
from coordinator.protocol.codec import checked
from coordinator.protocol.values import AboutSandbox

if TYPE_CHECKING:
    from coordinator.ops.requests.reader import RequestReader
    from coordinator.ops.requests.rows import RequestRow

COLUMNS = ("id", "time", "epoch", "action", "request", "status", "program", "why")


def warn_about(reader: "RequestReader") -> None:
    if count := reader.verifier.refused:
        output.note(f"Warning: {count} batches were left out, because no owner signed them.")
    if not reader.has_statuses:
        output.note("Warning: Redis cannot be read, so a gap in a last epoch would not be shown.")


def newest(
    sandbox: str, workspace: str | None, denied: bool, since: int | None, limit: int
) -> list["RequestRow"]:
    from coordinator.ops.requests.gaps import first_unfinished_epoch  # these are slow to import
    from coordinator.ops.requests.reader import Cursor, RequestReader, Selection
    from coordinator.transport.connection import connect

    config = load_config()
    key = checked(AboutSandbox, workspace=workspace or config.workspace, sandbox=sandbox).key

    async def read() -> list["RequestRow"]:
        async with connect(config) as connection:
            reader, now_ms = RequestReader(connection), connection.clock.wall_ms()
            status = await reader.status(key)
            start = Cursor(sys.maxsize, first_unfinished_epoch(status, now_ms) if status else None)
            page = await reader.newest(key, Selection(denied, since), limit + 1, start)
        warn_about(reader)
        if reader.has_statuses and status is None and not page.rows:
            raise Refused(Reason.UNKNOWN_SANDBOX, "no sandbox with this id has been admitted")
        if len(page.rows) > limit:
            output.note(f"These are the newest {limit:,}. There are older ones.")
        return page.rows[-limit:]

    return run_async(read())


@click.command(cls=Command)
@combine(id_argument, workspace_option, since_option)
@click.option("--denied", is_flag=True, help="Only those that were refused.")
@click.option(
    "--limit", type=click.IntRange(1, 1_000_000), default=1000, help="The newest so many."
)
def requests(
    sandbox_id: str, workspace: str | None, since: int | None, denied: bool, limit: int
) -> None:
    """List what the proxy allowed and denied for a sandbox, the oldest first.

    It reads the `requests` topic, which takes the auditor's rights in Kafka. A row whose action is
    `missing` marks where a supervisor could not send all of its records.
    """
    rows = newest(sandbox_id, workspace, denied, since, limit)
    if output.wants_json():
        return output.print_json([row.document() for row in rows])
    shown = (
        row.document() | {"id": row.short_id, "request": row.request, "why": row.reason or row.rule}
        for row in rows
    )
    return output.print_table(COLUMNS, shown)
