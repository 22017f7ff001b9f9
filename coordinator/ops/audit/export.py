"""Write audit entries as JSON lines, CSV or OCSF."""

import csv
import json
import re
from collections.abc import Callable
from typing import TextIO

from coordinator.ops.audit import ocsf
from coordinator.ops.audit.entries import AuditEntry
from coordinator.protocol.codec import printable

_JSON_LINES = (".jsonl", ".ndjson", ".json")
FORMATS = {"jsonl": _JSON_LINES, "csv": (".csv",), "ocsf": _JSON_LINES}
"""The file suffixes that suit each format."""
COLUMNS = ("id", "time", *AuditEntry._fields[1:])
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
"""Finds where a formula could start. Spreadsheets in much of Europe also split cells at `;`."""


def writer(form: str, file: TextIO, cell: str) -> Callable[[AuditEntry], object]:
    if form == "jsonl":
        return lambda entry: file.write(f"{compact(entry.document())}\n")
    if form == "ocsf":
        return lambda entry: file.write(f"{compact(ocsf.event(entry, cell))}\n")
    table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    table.writerow(COLUMNS)
    return lambda entry: table.writerow(map(_cell, entry.document().values()))


def compact(document: object) -> str:
    return json.dumps(document, separators=(",", ":"))


def _cell(value: object) -> object:
    if isinstance(value, dict):
        value = compact(value) if value else ""
    return _FORMULA.sub(r"\1'", printable(value)) if isinstance(value, str) else value
