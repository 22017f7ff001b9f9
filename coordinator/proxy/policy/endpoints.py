"""One endpoint's rules, compiled, and what they say of a request."""

from collections.abc import Callable, Sequence
from functools import partial
from ipaddress import ip_network
from typing import NamedTuple

from coordinator.proxy.policy.calls import AllowCall, Call, Content, DenyCall, unreadable
from coordinator.proxy.policy.globs import Glob, StepBudget
from coordinator.proxy.policy.graphql import graphql_calls
from coordinator.proxy.policy.json_rpc import HANDSHAKES, MCP_METHODS, json_rpc_calls, mcp_calls
from coordinator.proxy.policy.matchers import MESSAGE_METHOD, RULE_LISTS, TOOL_CALL, Matcher
from coordinator.proxy.policy.patterns import LooseGlob, path_glob, scope_of
from coordinator.proxy.policy.schema import Endpoint, FieldPath
from coordinator.proxy.policy.targets import Target, fold_name

MAX_READINGS = 2

_READING_OPTIONS = {"protocol", "path", "mcp", "persisted_queries", "graphql_persisted_queries"}
_READS = ("GET", "HEAD", "OPTIONS")
_PRESETS = {
    "rest": {"read-only": _READS, "read-write": (*_READS, "POST", "PUT", "PATCH"), "full": ("*",)},
    "websocket": {"read-only": ("GET",), "read-write": ("GET", MESSAGE_METHOD), "full": ("*",)},
    "graphql": {"read-only": ("query",), "read-write": ("query", "mutation"), "full": ("*",)},
}
_READERS: dict[str | None, Callable[[Endpoint, str, Target, Content], list[Call]]] = {
    "graphql": graphql_calls,
    "json-rpc": json_rpc_calls,
    "mcp": mcp_calls,
}


class Verdict(NamedTuple):
    """The rules that deny and that allow a request, if there are any."""

    denial: str | None
    allowance: str | None
    about: Call | None = None
    """The call that is denied, or that no rule allows."""


class Work(StepBudget):
    """What one decision may still do. Endpoints with the same options share a reading of a body."""

    def __init__(self) -> None:
        super().__init__()
        self._readings: dict[str, list[Call]] = {}

    def calls(self, options: str, read: Callable[[], list[Call]]) -> list[Call]:
        if options not in self._readings:
            if len(self._readings) == MAX_READINGS:
                raise unreadable(f"its endpoints would read it in over {MAX_READINGS} ways")
            self._readings[options] = read()
        return self._readings[options]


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
        self.entry = field_path[1]
        self.host, self.ports = spec.host or "", frozenset(spec.ports or [spec.port or 0])
        self.inspected, self.enforced = spec.protocol in RULE_LISTS, spec.enforcement == "enforce"
        self.relayed = spec.tls == "skip" or spec.protocol == "tcp"
        self.scope = scope_of(spec.path)
        self.specificity = len(spec.path.replace("*", "").strip("/"))
        self.networks = tuple(map(ip_network, spec.allowed_ips))
        self._read_calls = _READERS.get(spec.protocol)
        self.family = spec.protocol if self._read_calls else "rest"
        """Endpoints of one family have rules about the same thing, so their allows add up."""
        options = spec.mcp if spec.protocol == "mcp" else spec.json_rpc
        in_graphql = spec.protocol in ("graphql", "websocket")
        self.body_limit = spec.graphql_max_body_bytes if in_graphql else options.max_body_bytes
        reads = self.inspected and spec.protocol != "rest"
        self.reading_options = spec.model_dump_json(include=_READING_OPTIONS) if reads else ""
        self.allows: list[_AllowRule | _Preset] = []
        self.denies: list[DenyRule] = []
        self.call_allows: list[AllowCall] = []
        self.call_denies: list[DenyCall] = []
        self._compile()

    def _compile(self) -> None:
        spec, names_tools = self.spec, False
        for field, number, rule in spec.matchers():
            name = f"{field}.{number}"
            if isinstance(rule, Matcher) and field == "rules":
                self.allows.append(_AllowRule(name, rule))
            elif isinstance(rule, Matcher):
                self.denies.append(DenyRule(name, rule))
            elif field == "rules":
                kind, names, fields = rule.call_patterns()
                kinds = HANDSHAKES if spec.protocol == "mcp" and kind == HANDSHAKES[0] else [kind]
                self.call_allows += [AllowCall(name, each, names, fields) for each in kinds]
                names_tools = names_tools or bool(names)
            else:
                self.call_denies.append(DenyCall(name, *rule.call_patterns()))
        preset = _PRESETS.get(spec.protocol or "", {}).get(spec.access or "", ())
        if spec.protocol == "graphql":
            self.call_allows += [AllowCall("access", kind, (), ()) for kind in preset]
        elif preset:
            self.allows.append(_Preset("access", preset))
        if spec.allows_known_mcp_methods:
            known = (kind for kind in MCP_METHODS if not (names_tools and kind == TOOL_CALL))
            name = "mcp.allow_all_known_mcp_methods"
            self.call_allows += [AllowCall(name, kind, (), ()) for kind in known]

    def judge(self, method: str, target: Target, content: Content, budget: Work) -> Verdict:
        """Raise `ProxyError` if a body that the rules are about cannot be read."""
        if self._read_calls is not None:
            read = partial(self._read_calls, self.spec, method, target, content)
            calls = budget.calls(self.reading_options, read)
            # The messages after an upgrade would pass these rules by.
            return Verdict(None, None) if content.upgrades else self.judge_calls(calls, budget)
        if denial := self.first_match(self.denies, method, target, budget):
            return Verdict(denial, None)
        if self.spec.protocol == "websocket" and not (content.upgrades and method == "GET"):
            return Verdict(None, None)
        return Verdict(None, self.first_match(self.allows, method, target, budget))

    def judge_calls(self, calls: Sequence[Call], budget: StepBudget) -> Verdict:
        """Every call of a batch must be allowed, and none denied."""
        budget.spend(len(calls))
        for call in calls:
            if deny := next((r for r in self.call_denies if r.matches(call, budget)), None):
                return Verdict(f"{self.name}.{deny.name}", None, call)
        allowance = self.name
        for call in reversed(calls):
            if not (allow := next((r for r in self.call_allows if r.matches(call, budget)), None)):
                return Verdict(None, None, call)
            allowance = f"{self.name}.{allow.name}"
        return Verdict(None, allowance)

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
