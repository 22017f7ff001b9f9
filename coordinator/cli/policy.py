"""`coordinator policy`."""

import re
from pathlib import Path
from typing import Any

import click

from coordinator.cli import output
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

policy_file = combine(
    click.argument("file", type=FILE),
    click.option(
        "--ignore-binaries",
        is_flag=True,
        help="Let every program in the sandbox use every entry, as the supervisor's setting does.",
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
    """Check and explain OpenShell network policies. It needs no server."""


@policy.command()
@policy_file
def check(file: Path, ignore_binaries: bool, middlewares: tuple[str, ...]) -> int:
    """Exit 0 if the supervisor can enforce all of the network policy, or 1 and name each field."""
    read = _read(file, ignore_binaries, middlewares)
    notes = notes_on(read)
    if output.wants_json():
        problems = [{"field": field, "message": why} for field, why in read.problems.items()]
        output.print_json({"ok": not problems, "problems": problems, "notes": notes})
    else:
        verdict = "cannot be enforced, so it allows nothing" if read.problems else "can be enforced"
        lines = [*read.problems.values(), *(f"Note: {note}." for note in notes)]
        click.echo("\n".join(map(printable, [*lines, f"The network policy {verdict}."])))
    return 1 if read.problems else 0


@policy.command()
@policy_file
@click.argument("method")
@click.argument("url")
@click.option("--body", type=FILE, help="Holds the request's JSON, for GraphQL, JSON-RPC or MCP.")
def explain(file: Path, method: str, url: str, body: Path | None, **options: Any) -> int:
    """Say which rule decides a request. It exits 1 if the request is denied.

    A ws:// or wss:// URL asks for a WebSocket, and the method WEBSOCKET_TEXT for a message on it.
    It looks no name up and runs no middleware, so the supervisor may still refuse a request.
    """
    text = "" if body is None else read_text(body, MAX_INSPECTED_BYTES, "the body")
    found = _explain(_read(file, **options), method, url, text)
    if output.wants_json():
        output.print_json(found)
    else:
        verdict = "Allowed" if found["allowed"] else f"Denied ({found['error']})"
        rule = f" by {found['rule']}" if found["rule"] else ""
        click.echo(printable(f"{verdict}{rule}: {found['reason']}"))
    return 0 if found["allowed"] else 1


def _explain(read: Policy, method: str, url: str, body: str) -> dict[str, Any]:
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
        route = read.route(destination, addresses)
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


def _read(file: Path, ignore_binaries: bool, middlewares: tuple[str, ...]) -> Policy:
    data = read_limited(file, MAX_POLICY_BYTES, "the policy")
    return Policy(data, str(file), ignore_binaries, middlewares)
