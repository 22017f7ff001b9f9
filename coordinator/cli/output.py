"""Print results and errors, as text or as JSON."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import click
from pydantic import BaseModel
from rich.cells import cell_len

from coordinator import errors
from coordinator.errors import CoordinatorError
from coordinator.protocol.codec import printable

FAILURES_SHOWN = 10
_ERROR_NAMES = {
    errors.OutcomeUnknown: "outcome_unknown",  # before Unavailable, which it also is
    errors.Unavailable: "unavailable",
    errors.InvalidInput: "invalid_input",
    errors.Damaged: "damaged",
    errors.TooOld: "too_old",
    errors.NotConfirmed: "not_confirmed",
    errors.WaitTimedOut: "wait_timed_out",
}


def wants_json() -> bool:
    return "coordinator.--json" in click.get_current_context().meta


def note(text: str) -> None:
    """Print to standard error, so that standard output holds only the result."""
    click.echo(text, err=True)


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2 if sys.stdout.isatty() else None))


def print_json_with_list(document: dict[str, Any], name: str, items: Iterable[object]) -> None:
    """Print `document` with `items` under `name`, streaming them so a long list is not copied."""
    sys.stdout.write(json.dumps({**document, name: []}).removesuffix("]}"))
    sys.stdout.writelines(f"{', ' * bool(n)}{json.dumps(item)}" for n, item in enumerate(items))
    sys.stdout.write("]}\n")


def print_table(columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    """Print one line for each row, never wrapped or cut, so that ids can be copied and piped."""
    lines = [[column.upper().replace("_", " ") for column in columns]]
    lines += [
        ["-" if row.get(c) is None else printable(str(row[c])) for c in columns] for row in rows
    ]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (text + " " * (w - cell_len(text)) for text, w in zip(line, widths, strict=True))
        click.echo("  ".join(cells).rstrip())


def print_users_text(data: bytes) -> None:
    """Write a tenant's document exactly, or on a terminal with its control characters escaped."""
    if (stdout := click.get_binary_stream("stdout")).isatty():
        for line in data.decode(errors="replace").splitlines():
            click.echo(printable(line.expandtabs()))
    else:
        stdout.write(data)


def describe(error: CoordinatorError) -> dict[str, str]:
    """Return the fields that --json prints for an error."""
    name = next((name for kind, name in _ERROR_NAMES.items() if isinstance(error, kind)), "failed")
    fields = {"error": name, "message": str(error)}
    if isinstance(error, errors.Refused):
        fields["error"] = error.reason
    if isinstance(error, errors.Unavailable):
        fields["service"] = error.service
    if isinstance(error, errors.OutcomeUnknown):
        fields["command_id"] = error.command_id
    return fields


def exit_code(error: CoordinatorError) -> int:
    if isinstance(error, errors.InvalidInput):
        return 2
    return 3 if isinstance(error, errors.Unavailable) else 1


def print_rows(columns: Sequence[str], models: Iterable[BaseModel]) -> None:
    rows = [model.model_dump(mode="json") for model in models]
    if wants_json():
        print_json(rows)
    else:
        print_table(columns, rows)


def done(text: str = "", **document: object) -> None:
    """Report success: print `document` with --json, and otherwise any `text`."""
    if wants_json():
        print_json({"ok": True, **document})
    elif text:
        click.echo(printable(text))


def confirm(summary: str) -> None:
    """Ask whether to do what `summary` says. Raise `NotConfirmed` on no, or with no terminal."""
    if not sys.stdin.isatty():
        raise errors.NotConfirmed(f"{summary}. Nothing was applied; pass --yes to confirm")
    if not click.confirm(f"{summary}. Go on?", err=True):
        raise errors.NotConfirmed("nothing was applied")


def note_failures(failures: Mapping[str, CoordinatorError]) -> None:
    for name, error in list(failures.items())[:FAILURES_SHOWN]:
        note(f"Error: {printable(name)}: {error}")
    if len(failures) > FAILURES_SHOWN:
        note(f"{len(failures) - FAILURES_SHOWN} more failed; --json lists them all.")


@contextmanager
def progress(label: str, total: int | None, shown: bool = True) -> Iterator[Callable[..., None]]:
    """Show a bar if standard error is a terminal. Yield a function that takes the number done."""
    if not (shown and sys.stderr.isatty()):
        yield lambda *_: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    console = Console(stderr=True)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, redirect_stdout=False) as bars:
        bar = bars.add_task(label, total=total)
        yield lambda number, of=None: bars.update(bar, completed=number, total=of)
