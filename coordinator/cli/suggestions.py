"""What `coordinator policy suggest` does. It is apart because it loads Kafka's client."""

import difflib
import re
from pathlib import Path

from coordinator import Authority, InvalidInput
from coordinator.cli import output
from coordinator.cli.execution import load_config, run_async
from coordinator.cli.requests import newest
from coordinator.files import as_text, read_text, replacing
from coordinator.ops.requests.rows import RequestRow
from coordinator.protocol.codec import printable
from coordinator.proxy.policy import suggestions
from coordinator.proxy.policy.calls import Call
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.rules import MAX_POLICY_BYTES, Policy
from coordinator.proxy.policy.suggestions import Denial
from coordinator.proxy.supervisor.decision_log import DNS_PORT, MAX_TEXT_CHARS

DENIALS_READ = 100_000


def print_suggestion(
    sandbox_id: str,
    chosen: tuple[str, ...],
    workspace: str | None,
    since: int | None,
    hosts: tuple[str, ...],
    file: Path | None,
    out: Path | None,
) -> int:
    rows = _choose(newest(sandbox_id, workspace, True, since, DENIALS_READ), chosen, hosts)
    denials, left_out = dict[Denial, RequestRow](), dict[str, str]()
    for row in rows:
        if isinstance(denial := _as_denial(row), str):
            left_out[row.request or row.short_id] = denial
        else:
            denials[denial] = row
    name = str(file or "policy.yaml")
    before = (
        read_text(file, MAX_POLICY_BYTES, "the policy") if file else _policy(sandbox_id, workspace)
    )

    def compile_(text: str) -> Policy:
        if len(data := text.encode()) > MAX_POLICY_BYTES:
            raise InvalidInput(f"the policy would be over {MAX_POLICY_BYTES} bytes")
        used = Policy(data, name, True).file.network_middlewares.values()
        return Policy(data, name, True, [each.middleware for each in used])

    after, refused, notes = suggestions.suggest(before, denials, compile_)
    left_out |= {denials[denial].request or "": why for denial, why in refused.items()}
    diff = _diff(before, after, name)
    if out is not None and diff:
        with replacing(out, "w", encoding="utf-8", newline="") as written:
            written.write(after)
    if output.wants_json():
        skipped = [{"request": request, "reason": why} for request, why in left_out.items()]
        found = {"diff": diff, "policy": after, "left_out": skipped, "notes": notes}
        output.print_json({"ok": bool(diff), **found})
    else:
        output.print_users_text(diff.encode())
        for line in (
            *(f"Left out {each}: {why}." for each, why in left_out.items()),
            *(f"Note: {note}." for note in notes),
        ):
            output.note(printable(line))
        if not diff:
            output.note("There is nothing to add." if rows else "No denial was found.")
    return 0 if diff else 1


def _choose(
    rows: list[RequestRow], ids: tuple[str, ...], hosts: tuple[str, ...]
) -> list[RequestRow]:
    rows = [row for row in rows if row.action == "denied"]
    if ids:
        by_id = {name: row for row in rows for name in (row.id, row.short_id)}
        for unknown in (each for each in ids if each not in by_id):
            raise InvalidInput(f"no denial has the id {printable(unknown)}; see `sandbox requests`")
        rows = [by_id[each] for each in ids]
    wanted = {host.lower().removesuffix(".") for host in hosts}
    return [row for row in rows if row.host in wanted or not hosts]


def _as_denial(row: RequestRow) -> Denial | str:
    """Return the request in the policy's terms, or why no addition to a policy can allow it."""

    if row.error != "policy_denied" or row.caller or row.host is None or row.port is None:
        return f"it was not the policy's rules that refused it ({row.error})"
    if row.port == DNS_PORT and row.method is None and row.program is None:
        return "it was a lookup of the name, which does not show the port; add the endpoint by hand"
    if max(len(row.path or ""), len(row.program or "")) >= MAX_TEXT_CHARS:
        return "the record holds only the start of its path"
    if row.program is None and (row.rule or "").endswith(".binaries"):
        return "its program could not be identified"
    call = row.call and Call(row.call.kind, row.call.name, row.call.fields)
    return Denial(
        Destination(row.host, row.port), row.method, row.path or "", call or None, row.program
    )


def _policy(sandbox: str, workspace: str | None) -> str:
    config = load_config()

    async def fetch() -> bytes | None:
        async with Authority.connect(config) as authority:
            return await authority.policy(sandbox, workspace=workspace)

    return as_text(run_async(fetch()) or b"version: 1\n", "the sandbox's policy")


def _diff(before: str, after: str, name: str) -> str:
    old, new = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (before, after))
    name += "\t" * (" " in name)  # which is how `patch` finds the end of such a name
    lines = difflib.unified_diff(old, new, name, name)
    return "".join(x if x.endswith("\n") else f"{x}\n\\ No newline at end of file\n" for x in lines)
