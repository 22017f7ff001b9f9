"""Write rows as JSON lines, or as CSV that is safe to open in a spreadsheet."""

import csv
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TextIO

from coordinator.protocol.codec import printable

_JSON_LINES = (".jsonl", ".ndjson", ".json")
FORMATS = {"jsonl": _JSON_LINES, "csv": (".csv",), "ocsf": _JSON_LINES}
"""The file suffixes that suit each format."""
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
"""Finds where a formula could start. Spreadsheets in much of Europe also split cells at `;`."""

Write = Callable[[Mapping[str, Any]], object]


def writer(form: str, file: TextIO, columns: Sequence[str]) -> Write:
    if form != "csv":
        return lambda document: file.write(f"{compact(document)}\n")
    table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    table.writerow(columns)
    return lambda document: table.writerow([_cell(document[name]) for name in columns])


def compact(document: object) -> str:
    return json.dumps(document, separators=(",", ":"))


def _cell(value: object) -> object:
    if isinstance(value, dict):
        value = compact(value) if value else ""
    return _FORMULA.sub(r"\1'", printable(value)) if isinstance(value, str) else value
