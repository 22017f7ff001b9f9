"""The options and parameter types of the commands that read the past."""

from collections.abc import Collection
from datetime import tzinfo
from pathlib import Path
from typing import Any

import click

from coordinator.cli.base import FILE, Decorator, combine
from coordinator.clock import SystemClock
from coordinator.errors import InvalidInput
from coordinator.ops.audit import times
from coordinator.ops.audit.archive import MAGIC
from coordinator.ops.audit.times import LogPoint

FORMAT_SUFFIXES = frozenset(
    (
        *(".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xml", ".yaml", ".yml", ".toml"),
        *(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers", ".docx", ".doc", ".pdf", ".md"),
        *(".parquet", ".avro", ".orc", ".arrow", ".feather", ".db", ".sqlite", ".sqlite3", ".sql"),
        *(".html", ".htm", ".svg", ".png", ".jpg", ".jpeg", ".gif", ".webp"),
        *(".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip", ".7z", ".tar"),
    )
)
"""Suffixes by which other programs choose how to open a file. Any other suffix is allowed."""


class TimeOrBatch(click.ParamType):
    name = "time"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> LogPoint:
        try:
            whole_day = param is not None and param.name == "until"
            return times.parse(value, SystemClock().wall_ms(), whole_day)
        except InvalidInput as error:
            self.fail(str(error), param, ctx)


class Time(click.ParamType):
    """Gives Unix milliseconds."""

    name = "time"

    def __init__(self, zone: tzinfo | None = None) -> None:
        self._zone = zone

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return time_of(times.parse(value, SystemClock().wall_ms(), zone=self._zone))
        except InvalidInput as error:
            self.fail(str(error), param, ctx)


def time_of(point: LogPoint) -> int:
    if point.ms is None:
        raise InvalidInput(f"this needs a time, such as 2026-03-01 or `1h ago`, and not {point}")
    return point.ms


def archives_option(**options: Any) -> Decorator:
    kind = FILE
    return click.option("--archive", "archives", type=kind, multiple=True, **options)


tolerate_option = click.option(
    "--tolerate",
    type=click.Choice(["foreign", "recovery", "gap"]),
    multiple=True,
    help="Accept records that no key signed, a root's recovery, or one from beyond the records.",
)
log_options = combine(
    tolerate_option,
    archives_option(help="Read this in place of Kafka. May be repeated."),
    click.option("--live", is_flag=True, help="Go on from the archives' end into Kafka."),
    click.option("--root", metavar="KEY", help="The root public key.  [default: root_key]"),
)
since_option = click.option("--since", type=Time(), help="From then on, such as `1h ago`.")
workspace_option = click.option("--workspace", help="[default: the configuration's]")


class OutputFile(click.Path):
    """A path to overwrite. It must not be an archive or a key, which could not be made again."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = Path(str(super().convert(value, param, ctx)))
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(MAGIC)).startswith((MAGIC, b"-----BEGIN")):
                    self.fail(f"{path} is an archive or a key, and is never replaced.", param, ctx)
        return path


out_file = OutputFile(dir_okay=False, writable=True)


def require_suffix(out: Path, fitting: Collection[str], writes: str) -> None:
    """Refuse a file name that promises another format than the one that will be written."""
    suffix = out.suffix.lower()
    if suffix in FORMAT_SUFFIXES and suffix not in fitting:
        raise InvalidInput(f"--out names a {suffix} file, but this writes {writes}")
