"""Work out the narrowest entries that would allow some denied requests.

The agent chose the host, the method and the path of each, so none is ever read as a pattern. No
existing line changes, no deny rule is overridden, and every entry is tried before it is offered.
"""

import glob
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote

from pydantic import ValidationError

from coordinator import InvalidInput
from coordinator.documents import Document
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy import ssrf
from coordinator.proxy.policy.calls import Call
from coordinator.proxy.policy.confinement import Binary
from coordinator.proxy.policy.editing import SECTION, with_entries
from coordinator.proxy.policy.endpoints import CompiledEndpoint
from coordinator.proxy.policy.globs import StepBudget
from coordinator.proxy.policy.hosts import Destination, as_ip, canonical_host
from coordinator.proxy.policy.matchers import METHODS, has_wildcard
from coordinator.proxy.policy.routes import Route
from coordinator.proxy.policy.rules import Policy
from coordinator.proxy.policy.schema import Endpoint
from coordinator.proxy.policy.targets import Target
from coordinator.proxy.wire.messages import Program

MAX_DENIALS = 200
_INHERITED = (
    *("path", "allowed_ips", "allow_encoded_slash", "mcp", "json_rpc", "persisted_queries"),
    *("graphql_persisted_queries", "graphql_max_body_bytes"),
)
"""What a new endpoint must share with an existing one, for their allows to add up."""


class Denial(NamedTuple):
    destination: Destination
    method: str | None = None
    """None if the connection was refused before a request was made."""
    path: str = ""
    call: Call | None = None
    program: str | None = None


class Suggestion(NamedTuple):
    text: str
    """The whole policy, with the additions."""
    left_out: dict[Denial, str]
    notes: list[str]


class _NoRule(Exception):
    pass


def suggest(text: str, denials: Iterable[Denial], compile_: Callable[[str], Policy]) -> Suggestion:
    """`compile_` must set `ignore_binaries`, and raise `InvalidInput` for a bad policy."""
    if len(chosen := dict.fromkeys(denials)) > MAX_DENIALS:
        raise InvalidInput(f"there are over {MAX_DENIALS} different denials; choose some of them")
    policy, content = compile_(text), Document("the policy", text).content
    for problem in policy.problems(confined=False).values():
        raise InvalidInput(f"the policy cannot be enforced, so it allows nothing: {problem}")
    additions, left_out = dict[Denial, list[dict[str, Any]]](), dict[Denial, str]()
    for denial in chosen:
        try:
            additions[denial] = _checked_endpoints(policy, content, denial)
        except (_NoRule, ProxyError) as error:
            left_out[denial] = str(error)
    while additions:
        changed = with_entries(text, _entries(additions, policy))
        trial = compile_(changed)
        failures = {each: why for each in additions if (why := _why_denied(trial, each))}
        if not failures:
            return Suggestion(changed, left_out, _notes(additions))
        for denial, why_not in failures.items():
            left_out[denial] = f"an added rule would not help: {why_not}"
            del additions[denial]
    return Suggestion(text, left_out, [])


def _checked_endpoints(policy: Policy, content: Any, denial: Denial) -> list[dict[str, Any]]:
    try:
        canonical_host(denial.destination.host)
        if _why_denied(policy, denial) is None:
            raise _NoRule("the policy's rules already allow it")
        endpoints = _endpoints(policy, content, denial)
        for each in endpoints:
            Endpoint.model_validate(each, context=Counter())
        if denial.program is not None:
            Binary.model_validate({"path": glob.escape(denial.program)}, context=Counter())
    except ValueError as error:
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        why = str(cause).removeprefix("Value error, ").removeprefix("rules: ")
        raise _NoRule(f"no rule can name it exactly: {why}") from None
    return endpoints


def _endpoints(policy: Policy, content: Any, denial: Denial) -> list[dict[str, Any]]:
    host, port = denial.destination
    place = {"host": host, "port": port}

    def as_written(endpoint: CompiledEndpoint) -> dict[str, Any]:
        given = content[SECTION][endpoint.entry]["endpoints"][int(endpoint.name.rpartition(".")[2])]
        return {k: v for k, v in given.items() if k not in (*place, "ports") and v is not None}

    # This is what the policy has for the destination, whichever program asks.
    existing, chosen = None, list[CompiledEndpoint]()
    with suppress(ProxyError):
        existing = _route(policy, denial._replace(program=None))
        chosen = existing.select(Target(denial.path)).chosen if denial.method else []
    reads_calls = [each for each in chosen if each.inspected and each.spec.protocol != "rest"]
    if existing and (denial.method is None or (reads_calls and not _may_connect(policy, denial))):
        return [place | as_written(each) for each in existing.endpoints]
    if denial.method is None:
        return [place | {"protocol": "rest", "access": "read-only"}]
    if existing and (rule := _deny_rule(existing, denial)):
        raise _NoRule(f"{rule} denies it, and only you can decide to remove that")
    like = next(iter(reads_calls or chosen), None)
    inherited = {k: v for k, v in as_written(like).items() if k in _INHERITED} if like else {}
    protocol = reads_calls[0].spec.protocol if reads_calls else "rest"
    return [
        place
        | {"protocol": protocol}
        | inherited
        | {"rules": [{"allow": _allow(protocol, denial)}]}
    ]


def _allow(protocol: str | None, denial: Denial) -> dict[str, Any]:
    if protocol == "rest":
        if denial.method not in METHODS:
            raise _NoRule("its method is not one that a rule can name")
        path = quote(denial.path, safe="/%@=,+!&'():").replace("/:", "/%3A")
        return {"method": denial.method, "path": path}
    if (call := denial.call) is None or protocol == "websocket":
        raise _NoRule(f"its endpoint is {protocol}, and the record does not show what to allow")
    if has_wildcard("".join([call.kind, call.name or "", *call.fields])):
        raise _NoRule("its call has a character that a rule would read as a wildcard")
    if protocol != "graphql":
        return {"method": call.kind} | ({"tool": call.name} if call.name else {})
    if not call.fields:
        raise _NoRule("its operation has no field to allow")
    named = {"operation_name": call.name} if call.name else {}
    return {"operation_type": call.kind, **named, "fields": list(call.fields)}


def _entries(additions: dict[Denial, list[dict[str, Any]]], policy: Policy) -> dict[str, Any]:
    """Give each destination and program one entry, and join the rules of like endpoints."""
    groups: dict[tuple[Destination, str | None], dict[str, dict[str, Any]]] = {}
    for denial, endpoints in additions.items():
        group = groups.setdefault((denial.destination, denial.program), {})
        for endpoint in endpoints:
            rest = {name: value for name, value in endpoint.items() if name != "rules"}
            merged = group.setdefault(repr(rest), rest)
            for rule in endpoint.get("rules", ()):
                if rule not in merged.setdefault("rules", []):
                    merged["rules"].append(rule)
    entries: dict[str, Any] = {}
    for (destination, program), group in groups.items():
        name = stem = f"allow_{re.sub(r'[^a-z0-9]', '_', destination.host)[:200]}"
        number = 1
        while name in entries or name in policy.file.network_policies:
            name = f"{stem}_{(number := number + 1)}"
        entries[name] = {"endpoints": list(group.values())}
        if program is not None:
            entries[name]["binaries"] = [{"path": glob.escape(program)}]
    return entries


def _notes(additions: dict[Denial, list[dict[str, Any]]]) -> list[str]:
    notes = []
    for denial, endpoints in additions.items():
        if denial.method is None and any("access" in each for each in endpoints):
            notes.append(
                f"{denial.destination} was refused before it was sent a request, so its entry "
                "has `access` and names no path; replace that with `rules` if you know them"
            )
    return list(dict.fromkeys(notes))


def _route(policy: Policy, denial: Denial) -> Route:
    path, addresses = denial.program, [*filter(None, [as_ip(denial.destination.host)])]
    program = None if path is None else Program(path, names=(path,))
    route = policy.route(denial.destination, addresses, program)
    ssrf.check(denial.destination, addresses, route.address_rules)
    return route


def _may_connect(policy: Policy, denial: Denial) -> bool:
    return _why_denied(policy, denial._replace(method=None)) is None


def _deny_rule(route: Route, denial: Denial) -> str | None:
    target, budget = Target(denial.path), StepBudget()
    for each in (each for each in route.endpoints if each.scope.may_contain(target, budget)):
        found = each.first_match(each.denies, denial.method or "", target, budget)
        if found := found or (denial.call and each.judge_calls([denial.call], budget).denial):
            return found
    return None


def _why_denied(policy: Policy, denial: Denial) -> str | None:
    try:
        route = _route(policy, denial)
        if denial.method is None:
            return None
        if denial.call is None:
            route.decide(denial.method, Target(denial.path))
            return None
        chosen = route.select(Target(denial.path)).chosen
        allows = any(each.judge_calls([denial.call], StepBudget()).allowance for each in chosen)
        return _deny_rule(route, denial) or (None if allows else f"no rule allows {denial.call}")
    except ProxyError as refusal:
        return refusal.detail
