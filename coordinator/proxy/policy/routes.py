"""Decide the requests to one destination.

If any of its endpoints is inspected, only the inspected ones decide: of those whose `path` covers a
request, the most specific say what is allowed, and any of them can deny it. A request that breaks
the rules is blocked, unless every endpoint involved says `audit`. Then it is only reported.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.calls import Call, Content, unreadable
from coordinator.proxy.policy.endpoints import CompiledEndpoint, Verdict, Work
from coordinator.proxy.policy.globs import StepBudget
from coordinator.proxy.policy.graphql import message_calls
from coordinator.proxy.policy.hosts import Destination, Ip
from coordinator.proxy.policy.matchers import MESSAGE_METHOD
from coordinator.proxy.policy.schema import Endpoint, Middleware
from coordinator.proxy.policy.ssrf import AddressRules
from coordinator.proxy.policy.targets import Target
from coordinator.proxy.wire.messages import Program

NO_CONTENT = Content()

_METHOD_PARAMETERS = frozenset(("_method", "$httpmethod", "x-http-method-override"))


class Allowed(NamedTuple):
    rule: str
    violation: str | None = None
    """Why the request would be blocked, if the endpoint enforced its rules."""


class Route:
    """The endpoints that match one destination. Where they differ, the strictest applies."""

    def __init__(
        self,
        destination: Destination,
        endpoints: list[CompiledEndpoint],
        addresses: Sequence[Ip],
        middlewares: Sequence[tuple[str, Middleware]],
        program: Program | None,
    ) -> None:
        self.addresses, self.program = addresses, program
        inspected = [each for each in endpoints if each.inspected]
        self.endpoints, self.middlewares = inspected or endpoints, middlewares
        self.destination, self.rule = destination, self.endpoints[0].name
        self.inspected = bool(inspected)
        self.relayed = all(each.relayed for each in endpoints)
        """Whether a tunnel's bytes pass untouched, with any TLS inside them."""
        self.address_rules = AddressRules(
            allow_private=any("*" not in each.host or each.networks for each in endpoints),
            allowed_ips=tuple(each.networks for each in endpoints if each.networks),
        )
        self.same_for_all: Selection | None = None
        """The selection for every target, where no endpoint has a path."""
        if not (inspected and any(each.spec.path for each in inspected)):
            self.same_for_all = Selection(self.endpoints, self.endpoints, inspected=self.inspected)

    def select(self, target: Target) -> "Selection":
        """Return the endpoints that decide a target's requests, or raise `ProxyError`."""
        if self.same_for_all is not None:
            return self.same_for_all
        budget = StepBudget()
        possible = [each for each in self.endpoints if each.scope.may_contain(target, budget)]
        certain = [each for each in possible if each.scope.contains(target, budget)]
        if not certain:
            raise ProxyError("policy_denied", f"no endpoint's path covers {_in_words(target)}")
        most = max(each.specificity for each in certain)
        return Selection(possible, [each for each in certain if each.specificity == most])

    def decide(self, method: str, target: Target, content: Content = NO_CONTENT) -> Allowed:
        return self.select(target).decide(method, target, content)


class Selection:
    def __init__(
        self,
        possible: list[CompiledEndpoint],
        chosen: list[CompiledEndpoint],
        inspected: bool = True,
    ) -> None:
        """`possible` endpoints cover the path for some server, and `chosen` ones for every one."""
        self.chosen, self._inspected = chosen, inspected
        most, self._families = chosen[0].specificity, {each.family for each in chosen}
        # A wider endpoint of another protocol could not read a body that is meant for these.
        self._judges = [
            each
            for each in possible
            if each.specificity >= most or each.family == "rest" or each.family in self._families
        ]
        # A narrower endpoint restricts a wider one, so it holds for every spelling of its path.
        self._narrower = [each for each in possible if each.specificity > most]
        self._sockets = [each for each in self._judges if each.spec.protocol == "websocket"]
        self._upgrade_judges = self._request_judges = self._judges
        if any(each.spec.protocol == "websocket" for each in chosen) and len(self._families) > 1:
            # GraphQL over HTTP and over WebSocket often share a path, and each has its endpoint.
            self._upgrade_judges = [each for each in self._judges if each.family == "rest"]
            self._request_judges = [e for e in self._judges if e.spec.protocol != "websocket"]
        limits = [each.body_limit for each in self._judges if each.family != "rest"]
        self.body_limit = min(limits, default=0)
        """How much of a body its rules read. They read none if this is 0."""
        specs = [each.spec for each in chosen]
        self.rewrites_bodies = any(each.request_body_credential_rewrite for each in specs)
        self.rewrites_messages = any(each.websocket_credential_rewrite for each in specs)
        self.signing: Endpoint | None = next((s for s in specs if s.credential_signing), None)
        bindings = (each.credential_binding for each in specs)
        self.provider = next((each.provider for each in bindings if each), None)

    @property
    def judges_messages(self) -> bool:
        return bool(self._sockets)

    @property
    def reads_messages(self) -> bool:
        return any(each.call_allows or each.call_denies for each in self._sockets)

    def decide(self, method: str, target: Target, content: Content) -> Allowed:
        """Return the rule that allows a request, or raise `ProxyError`."""
        if not self._inspected:
            return Allowed(self.chosen[0].name)
        if len(content.body) > self.body_limit > 0:
            raise unreadable(f"its body is over {self.body_limit} bytes")
        self._refuse_ambiguous(target)
        method, budget = method.upper(), Work()
        judges = self._upgrade_judges if content.upgrades else self._request_judges
        budget.spend(len(judges))
        verdicts = {each: each.judge(method, target, content, budget) for each in judges}
        return self._combine(verdicts, f"{method} ", target)

    def decide_message(self, target: Target, text: str | None) -> Allowed:
        """Decide a WebSocket message from the agent. A binary one has no `text`."""
        budget = Work()
        verdicts = {each: _judge_message(each, target, text, budget) for each in self._sockets}
        return self._combine(verdicts, "a WebSocket message to ", target)

    def _combine(
        self, verdicts: dict[CompiledEndpoint, Verdict], what: str, target: Target
    ) -> Allowed:
        if len(verdicts) == 1 and (only := verdicts.get(self.chosen[0])) and only.allowance:
            return Allowed(only.allowance)
        chosen = [each for each in self.chosen if each in verdicts]
        for denial, _, call in verdicts.values():
            if denial:
                denying = [each for each, verdict in verdicts.items() if verdict.denial]
                why = f"a deny rule matches {call or what + target.path}"
                return _violation([*chosen, *denying], denial, why)
        allowances = {e.family: rule for e in reversed(chosen) if (rule := verdicts[e].allowance)}
        refusing = [e for e in self._narrower if e in verdicts and not verdicts[e].allowance]
        refusing += [each for each in chosen if each.family not in allowances]
        if not refusing:
            return Allowed(next(iter(allowances.values()), self.chosen[0].name))
        call = verdicts[refusing[0]].about
        why = f"no rule allows {call or what + _in_words(target)}"
        return _violation([*refusing, *chosen], refusing[0].name, why, call)

    def _refuse_ambiguous(self, target: Target) -> None:
        first = self.chosen[0].name
        target.require_readable()
        if target.has_encoded_slash and not all(e.spec.allow_encoded_slash for e in self.chosen):
            why = "the path has %2F, and the endpoint lacks allow_encoded_slash"
            raise ProxyError("policy_denied", why, first)
        if not _METHOD_PARAMETERS.isdisjoint(target.parameters):
            raise ProxyError("policy_denied", "a parameter may not override the method", first)


def _judge_message(
    endpoint: CompiledEndpoint, target: Target, text: str | None, budget: Work
) -> Verdict:
    """An endpoint with GraphQL rules takes only GraphQL. With allows, only those count."""
    if denial := endpoint.first_match(endpoint.denies, MESSAGE_METHOD, target, budget):
        return Verdict(denial, None)
    if endpoint.call_allows or endpoint.call_denies:
        if text is None or len(text) > endpoint.body_limit:
            raise unreadable(f"a message must be text of at most {endpoint.body_limit} characters")
        calls = budget.calls(endpoint.reading_options, partial(message_calls, endpoint.spec, text))
        verdict = endpoint.judge_calls(calls, budget)
        if verdict.denial or endpoint.call_allows:
            return verdict
    return Verdict(None, endpoint.first_match(endpoint.allows, MESSAGE_METHOD, target, budget))


def _in_words(target: Target) -> str:
    several = len(target.readings) > 1
    return f"{target.path} in every way that servers read it" if several else target.path


def _violation(
    endpoints: list[CompiledEndpoint], rule: str, why: str, call: Call | None = None
) -> Allowed:
    if any(each.enforced for each in endpoints):
        raise ProxyError("policy_denied", why, rule, call._asdict() if call else None)
    return Allowed(rule, why)
