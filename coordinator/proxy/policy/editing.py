"""Add entries to a policy's text, and leave every other line as its author wrote it."""

import json
import re
import textwrap
from typing import Any, ClassVar

import yaml

SECTION = "network_policies"


class _Dumper(yaml.SafeDumper):
    """Quotes only what would be read as null, since a policy's scalars are all read as text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [each for each in resolvers if each[0].endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeDumper.yaml_implicit_resolvers.items()
    }

    def represent_number(self, number: int) -> yaml.ScalarNode:
        return self.represent_str(str(number))

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(int, _Dumper.represent_number)


def with_entries(text: str, entries: dict[str, Any]) -> str:
    """Put the entries first under `network_policies`, in a document that is known to parse."""
    root: Any = yaml.compose(text, yaml.CBaseLoader)
    newline = "\r\n" if "\r\n" in text else "\n"
    key, value = next(((k, v) for k, v in root.value if k.value == SECTION), (None, None))

    def block(content: dict[str, Any], column: int) -> str:
        lines = yaml.dump(content, Dumper=_Dumper, sort_keys=False, width=1 << 20)
        return textwrap.indent(lines, " " * column).replace("\n", newline)

    def in_braces(mapping: Any, content: dict[str, Any]) -> str:
        at = text.index("{", mapping.start_mark.index) + 1
        return text[:at] + json.dumps(content)[1:-1] + ", " * bool(mapping.value) + text[at:]

    if key is None or value is None:
        if root.flow_style:
            return in_braces(root, {SECTION: entries})
        ending = "" if text.endswith("\n") else newline
        return text + ending + block({SECTION: entries}, root.value[0][0].start_mark.column)
    has_entries = isinstance(value, yaml.MappingNode) and value.value
    if has_entries and value.flow_style:
        return in_braces(value, entries)
    if not has_entries:  # remove the `{}` or the `null`
        before, after = text[: value.start_mark.index], text[value.end_mark.index :]
        if root.flow_style:
            return f"{before}{json.dumps(entries)}{after}"
        text = before.rstrip(" ") + after
    column = value.value[0][0].start_mark.column if has_entries else key.start_mark.column + 2
    line_end = re.compile(r"\n|\Z").search(text, key.end_mark.index)
    head = text[: line_end.end()] if line_end else text
    return head + newline * (not head.endswith("\n")) + block(entries, column) + text[len(head) :]
