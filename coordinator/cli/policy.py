"""`coordinator policy`."""

import re
from pathlib import Path
from typing import Any

import click

from coordinator.cli import output, params
from coordinator.cli.base import FILE, Group, combine
from coordinator.errors import InvalidInput
from coordinator.files import read_limited, read_text
from coordinator.protocol.codec import printable
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy import ssrf
from coordinator.proxy.policy.calls import Content
from coordinator.proxy.policy.hosts import as_ip
from coordinator.proxy.policy.matchers import MESSAGE_METHOD
from coordinator.proxy.policy.notes import notes_on
from coordinator.proxy.policy.rules import MAX_POLICY_BYTES, Policy
from coordinator.proxy.policy.schema import MAX_INSPECTED_BYTES
from coordinator.proxy.policy.targets import Target, split_url
from coordinator.proxy.wire.messages import Program

policy_file = combine(
    click.argument("file", type=FILE),
    click.option("--confined", is_flag=True, help="Judge it for `run`, and not for a sidecar."),
    click.option(
        "--ignore-binaries",
        is_flag=True,
        help="With a sidecar, let every program use every entry, as the supervisor's setting does.",
    ),
    click.option(
        "--middleware",
        "middlewares",
        multiple=True,
        metavar="NAME",
        help="One that the supervisor's settings register. May be repeated.",
    ),
)


@click.group(cls=Group)
def policy() -> None:
    """Check, explain and extend OpenShell network policies. Only `suggest` needs servers."""


@policy.command()
@policy_file
def check(file: Path, confined: bool, **options: Any) -> int:
    """Exit 0 if all of the policy can be enforced, or 1 and name each field."""
    read = _read(file, confined, **options)
    found, notes = read.problems(confined), notes_on(read, confined)
    if output.wants_json():
        problems = [{"field": field, "message": why} for field, why in found.items()]
        output.print_json({"ok": not problems, "problems": problems, "notes": notes})
    else:
        verdict = "cannot be enforced, so it allows nothing" if found else "can be enforced"
        lines = [*found.values(), *(f"Note: {note}." for note in notes)]
        subject = "The policy" if confined else "The network policy"
        click.echo("\n".join(map(printable, [*lines, f"{subject} {verdict}."])))
    return 1 if found else 0


@policy.command()
@policy_file
@click.argument("method")
@click.argument("url")
@click.option("--body", type=FILE, help="Holds the request's JSON, for GraphQL, JSON-RPC or MCP.")
@click.option(
    "--binary",
    "binaries",
    multiple=True,
    metavar="PATH",
    help="The program that connects, which implies --confined. Repeat it for each ancestor.",
)
def explain(
    file: Path,
    method: str,
    url: str,
    body: Path | None,
    binaries: tuple[str, ...],
    confined: bool,
    **options: Any,
) -> int:
    """Say which rule decides a request. It exits 1 if the request is denied.

    A ws:// or wss:// URL asks for a WebSocket, and the method WEBSOCKET_TEXT for a message on it.
    It looks no name up and runs no middleware, so the supervisor may still refuse a request.
    """
    text = "" if body is None else read_text(body, MAX_INSPECTED_BYTES, "the body")
    if not all(path.startswith("/") for path in binaries):
        raise InvalidInput("--binary must be an absolute path, as it is inside the sandbox")
    program = Program(next(iter(binaries), None), names=binaries) if confined or binaries else None
    found = _explain(_read(file, program is not None, **options), method, url, text, program)
    if output.wants_json():
        output.print_json(found)
    else:
        verdict = "Allowed" if found["allowed"] else f"Denied ({found['error']})"
        rule = f" by {found['rule']}" if found["rule"] else ""
        click.echo(printable(f"{verdict}{rule}: {found['reason']}"))
    return 0 if found["allowed"] else 1


@policy.command()
@click.argument("sandbox_id", metavar="ID")
@click.argument("chosen", nargs=-1, metavar="[REQUEST_ID]...")
@combine(params.workspace_option, params.since_option)
@click.option("--host", "hosts", multiple=True, help="Only denials for this host. May be repeated.")
@click.option("--policy", "file", type=FILE, help="Add to this file.  [default: its policy now]")
@click.option("--out", type=params.out_file, help="Also write the whole new policy here.")
def suggest(**options: Any) -> int:
    """Print the narrowest addition to a policy that would allow a sandbox's denied requests.

    It prints a diff, and changes nothing in the cell. Choose denials by the ids that `sandbox
    requests --denied` shows, or it takes them all. The agent chose these requests, so read the diff
    before you use it. It exits 1 if it has nothing to add.
    """
    from coordinator.cli.suggestions import print_suggestion

    return print_suggestion(**options)


def _explain(
    read: Policy, method: str, url: str, body: str, program: Program | None
) -> dict[str, Any]:
    if not (method.isascii() and method.replace("-", "").replace("_", "").isalpha()):
        raise InvalidInput("METHOD must be a word such as GET")
    url, upgrades = re.subn("^ws", "http", url, flags=re.IGNORECASE)
    content = Content({b"content-type": b"application/json"}, body.encode(), bool(upgrades))
    try:
        _, destination, rest = split_url(url.partition("#")[0])
    except ValueError as error:
        raise InvalidInput(f"URL: {printable(str(error))}") from None
    found: dict[str, Any] = {"allowed": False, "destination": str(destination), "path": None}
    try:
        addresses = [*filter(None, [as_ip(destination.host)])]
        route = read.route(destination, addresses, program)
        ssrf.check(destination, addresses, route.address_rules)
        if route.relayed:
            rule, violation = route.rule, None
        else:
            target = Target(rest)
            found["path"] = target.path
            is_message = upgrades and method.upper() == MESSAGE_METHOD
            rule, violation = route.decide("GET" if is_message else method, target, content)
            if is_message and (selection := route.select(target)).judges_messages:
                rule, violation = selection.decide_message(target, body)
    except ProxyError as refusal:
        return found | {"rule": refusal.rule, "error": refusal.code, "reason": refusal.detail}
    reason = f"{violation}, but the endpoint only audits" if violation else "it matches"
    return found | {"allowed": True, "rule": rule, "audited": bool(violation), "reason": reason}


def _read(
    file: Path, confined: bool, ignore_binaries: bool, middlewares: tuple[str, ...]
) -> Policy:
    data = read_limited(file, MAX_POLICY_BYTES, "the policy")
    read = Policy(data, str(file), ignore_binaries, middlewares)
    if confined and read.malformed_sections:
        raise InvalidInput(read.malformed_sections)
    return read
