"""Decide connections and requests by a policy.

The default is to deny. A connection needs an endpoint with its host and port. If any such endpoint
is inspected, only the inspected ones decide its requests: of those whose `path` covers a request,
the most specific say what is allowed, and any of them can deny it. A request that breaks the rules
is blocked, unless every endpoint involved says `audit`. Then it is forwarded and reported.
"""

from collections.abc import Sequence
from ipaddress import ip_network
from typing import NamedTuple

from coordinator.documents import Document
from coordinator.files import as_text
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.globs import Glob, StepBudget
from coordinator.proxy.policy.hosts import Destination, host_glob
from coordinator.proxy.policy.patterns import LooseGlob, path_glob, scope_of
from coordinator.proxy.policy.schema import Endpoint, FieldPath, Matcher, PolicyFile
from coordinator.proxy.policy.ssrf import AddressRules
from coordinator.proxy.policy.targets import Target, fold_name

MAX_POLICY_BYTES = 256 * 1024
MAX_VALUES = 60_000
MAX_EXPANDED_CHARS = 512 * 1024
MAX_PROBLEMS = 100
STEPS_PER_ENDPOINT = 4
STEPS_PER_NETWORK = 16
"""Each is compared with every address that the destination resolves to."""

_READS = ("GET", "HEAD", "OPTIONS")
_PRESETS = {"read-only": _READS, "read-write": (*_READS, "POST", "PUT", "PATCH"), "full": ("*",)}
_METHOD_PARAMETERS = ("_method", "$httpmethod", "x-http-method-override")


class Allowed(NamedTuple):
    rule: str
    violation: str | None = None
    """Why the request would be blocked, if the endpoint enforced its rules."""


class _Rule:
    def __init__(self, name: str, methods: Sequence[str]) -> None:
        self.name, self._methods = name, {*methods, *(["HEAD"] if "GET" in methods else [])}

    def covers_method(self, method: str) -> bool:
        return "*" in self._methods or method in self._methods


class _Preset(_Rule):
    def matches(self, target: Target, budget: StepBudget) -> bool:
        return True


class _AllowRule(_Rule):
    def __init__(self, name: str, spec: Matcher) -> None:
        super().__init__(name, [spec.method])
        self._path = path_glob(spec.path)
        self._query = [
            (key, fold_name(key), [Glob(text, ".") for text in patterns.any])
            for key, patterns in spec.query.items()
        ]

    def matches(self, target: Target, budget: StepBudget) -> bool:
        """Return whether every reading of the path, and every value of each parameter, matches."""
        for path in target.readings:
            if not self._path.matches(path, budget):
                return False
        return all(
            key in target.parameter_names
            and all(
                any(glob.matches(value.text, budget) for glob in globs)
                for value in target.parameters[folded]
            )
            for key, folded, globs in self._query
        )


class DenyRule(_Rule):
    def __init__(self, name: str, spec: Matcher) -> None:
        super().__init__(name, [spec.method])
        self.spec, self._path = spec, LooseGlob.of_path(spec.path)
        self._query = [
            (fold_name(key), [LooseGlob.of_value(text) for text in patterns.any])
            for key, patterns in spec.query.items()
        ]

    def matches(self, target: Target, budget: StepBudget) -> bool:
        """Return whether some spelling of the path, and some value of each parameter, matches."""
        return self._path.matches(target.spellings, budget) and all(
            key in target.parameters
            and any(glob.matches(target.parameters[key], budget) for glob in globs)
            for key, globs in self._query
        )


class CompiledEndpoint:
    def __init__(self, number: int, field_path: FieldPath, spec: Endpoint) -> None:
        self.number, self.name, self.spec = number, ".".join(field_path), spec
        self.host, self.ports = spec.host or "", frozenset(spec.ports or [spec.port or 0])
        self.inspected, self.enforced = spec.protocol == "rest", spec.enforcement == "enforce"
        self.relayed = spec.tls == "skip" or spec.protocol == "tcp"
        self.scope = scope_of(spec.path)
        self.specificity = len(spec.path.replace("*", "").strip("/"))
        self.networks = tuple(map(ip_network, spec.allowed_ips))
        self.allows: list[_AllowRule | _Preset] = [
            _AllowRule(f"rules.{n}", rule.allow) for n, rule in enumerate(spec.rules)
        ]
        if spec.access:
            self.allows.append(_Preset("access", _PRESETS[spec.access]))
        self.denies = [DenyRule(f"deny_rules.{n}", rule) for n, rule in enumerate(spec.deny_rules)]

    def first_match(
        self,
        rules: Sequence[_AllowRule | _Preset | DenyRule],
        method: str,
        target: Target,
        budget: StepBudget,
    ) -> str | None:
        """Return the full name of the first of `rules` that matches."""
        budget.spend(len(rules) // 2)
        for rule in rules:
            if rule.covers_method(method) and rule.matches(target, budget):
                return f"{self.name}.{rule.name}"
        return None


class Route:
    """The endpoints that match one destination. Where they differ, the strictest applies."""

    def __init__(self, destination: Destination, endpoints: list[CompiledEndpoint]) -> None:
        self._inspected = [each for each in endpoints if each.inspected]
        self.destination, self.rule = destination, (self._inspected or endpoints)[0].name
        self.inspected = bool(self._inspected)
        self.relayed = all(each.relayed for each in endpoints)
        """Whether a tunnel's bytes pass untouched, with any TLS inside them."""
        self.address_rules = AddressRules(
            allow_private=any("*" not in each.host or each.networks for each in endpoints),
            allowed_ips=tuple(each.networks for each in endpoints if each.networks),
        )

    def decide(self, method: str, target: Target) -> Allowed:
        """Return the rule that allows a request, or raise `ProxyError`."""
        if not self.inspected:
            return Allowed(self.rule)
        method, request, budget = method.upper(), f"{method} {target.path}", StepBudget()
        if len(target.readings) > 1:
            request += " in every way that servers read it"
        possible = [each for each in self._inspected if each.scope.may_contain(target, budget)]
        certain = {each: None for each in possible if each.scope.contains(target, budget)}
        if not certain:
            raise ProxyError("policy_denied", f"no endpoint's path covers {request}")
        most = max(each.specificity for each in certain)
        chosen = [each for each in certain if each.specificity == most]
        _refuse_ambiguous(chosen, target)

        denials = {e: r for e in possible if (r := e.first_match(e.denies, method, target, budget))}
        if denials:
            why = f"a deny rule matches {method} {target.path}"
            return _violation([*chosen, *denials], next(iter(denials.values())), why)
        # A narrower endpoint restricts a wider one, so it holds for every spelling of its path.
        narrower = (each for each in possible if each.specificity > most)
        not_allowing = [e for e in narrower if not e.first_match(e.allows, method, target, budget)]
        allowing = (each.first_match(each.allows, method, target, budget) for each in chosen)
        if not not_allowing and (rule := next(filter(None, allowing), None)):
            return Allowed(rule)
        involved = [*not_allowing, *chosen]
        return _violation(involved, involved[0].name, f"no rule allows {request}")


def _refuse_ambiguous(endpoints: list[CompiledEndpoint], target: Target) -> None:
    if target.has_encoded_slash and not all(e.spec.allow_encoded_slash for e in endpoints):
        why = "the path has %2F, and the endpoint lacks allow_encoded_slash"
        raise ProxyError("policy_denied", why, endpoints[0].name)
    if any(name in target.parameters for name in _METHOD_PARAMETERS):
        why = "a parameter may not override the method"
        raise ProxyError("policy_denied", why, endpoints[0].name)


def _violation(endpoints: list[CompiledEndpoint], rule: str, why: str) -> Allowed:
    if any(each.enforced for each in endpoints):
        raise ProxyError("policy_denied", why, rule)
    return Allowed(rule, why)


class Policy:
    """A compiled policy. It never changes, so sandboxes with the same document may share one."""

    def __init__(self, data: bytes, name: str, ignore_binaries: bool) -> None:
        """Raise `InvalidInput` if the document is malformed or over a limit."""
        limits = {"most_values": MAX_VALUES, "most_chars": MAX_EXPANDED_CHARS}
        document = Document(name, as_text(data, name), keep_blanks=True, **limits)
        self.file = document.read(PolicyFile)
        found = zip(range(MAX_PROBLEMS), self.file.unenforceable(ignore_binaries), strict=False)
        self.problems = {".".join(path): document.at(path, why) for _, (path, why) in found}
        """Why each of the first unenforceable fields is so. If there is any, nothing is allowed."""
        self.endpoints = [CompiledEndpoint(n, *e) for n, e in enumerate(self.file.endpoints())]
        self._by_host: dict[str, list[CompiledEndpoint]] = {}
        for endpoint in self.endpoints:
            self._by_host.setdefault(endpoint.host, []).append(endpoint)
        self._wildcards = {host: host_glob(host) for host in self._by_host if "*" in host}

    def route(self, destination: Destination) -> Route:
        """Return the endpoints for a destination, or raise `ProxyError`."""
        for field, why in self.problems.items():
            raise ProxyError("policy_denied", f"the policy cannot be enforced: {why}", field)
        budget = StepBudget()
        if not (endpoints := self.endpoints_for(destination, budget)):
            raise ProxyError("policy_denied", f"no endpoint allows {destination}")
        budget.spend(STEPS_PER_NETWORK * sum(len(each.networks) for each in endpoints))
        return Route(destination, endpoints)

    def endpoints_for(self, destination: Destination, budget: StepBudget) -> list[CompiledEndpoint]:
        """Return the endpoints that match a destination, in the file's order."""
        host, port = destination
        hosts = {host, *(text for text, g in self._wildcards.items() if g.matches(host, budget))}
        named = [endpoint for each in hosts for endpoint in self._by_host.get(each, ())]
        budget.spend(STEPS_PER_ENDPOINT * len(named))
        return sorted((each for each in named if port in each.ports), key=lambda e: e.number)

    def intercepted(self) -> set[str]:
        """Return the addresses and domains under which the proxy may need a certificate."""
        hosts = (each.host for each in self.endpoints if each.host and not each.relayed)
        return {h.rpartition("*")[2].partition(".")[2] if "*" in h else h for h in hosts}
