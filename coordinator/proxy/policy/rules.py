"""Deciding by a policy.

The default is to deny. A connection needs an endpoint with its host and port. Of the inspected ones
whose `path` covers a request, the most specific say what is allowed, and any of them can deny it.
An endpoint that is not inspected allows every request that none denies. A request that breaks the
rules is blocked if an endpoint involved says `enforce`, and is otherwise forwarded and reported.
"""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from ipaddress import ip_network
from typing import NamedTuple

from coordinator.documents import Document
from coordinator.files import as_text
from coordinator.proxy.policy.globs import Glob
from coordinator.proxy.policy.guards import Reach
from coordinator.proxy.policy.hosts import Destination, host_glob
from coordinator.proxy.policy.schema import Endpoint, Matcher, PolicyFile, Where
from coordinator.proxy.policy.targets import Target, in_scope, path_glob
from coordinator.proxy.refusals import Refusal

MAX_POLICY_BYTES = 256 * 1024
MAX_VALUES = 50_000

_READS = ("GET", "HEAD", "OPTIONS")
_PRESETS = {"read-only": _READS, "read-write": (*_READS, "POST", "PUT", "PATCH"), "full": ("*",)}


class Allowed(NamedTuple):
    rule: str
    violation: str | None = None
    """Why it would be blocked, if the endpoint did not only audit."""


class _Rule:
    def __init__(self, name: str, matcher: Matcher) -> None:
        self.name, self._path = name, path_glob(matcher.path)
        method = matcher.method.upper()
        self._methods = ("GET", "HEAD") if method == "GET" else (method,)
        self._query = {
            key: [(text, Glob(text.split("."))) for text in globs.any]
            for key, globs in matcher.query.items()
        }

    def allows(self, method: str, target: Target) -> bool:
        return self._covers(method, target) and all(
            all(any(glob.matches(value.split(".")) for _, glob in globs) for value in values)
            for values, globs in self._values(target)
        )

    def denies(self, method: str, target: Target) -> bool:
        """Here `*` crosses dots too, so that adding one does not get round the rule."""
        return self._covers(method, target) and all(
            any(fnmatchcase(value, text) for value in values for text, _ in globs)
            for values, globs in self._values(target)
        )

    def _covers(self, method: str, target: Target) -> bool:
        named = "*" in self._methods or method in self._methods
        present = self._query.keys() <= target.parameters.keys()
        return named and present and self._path.matches(target.segments)

    def _values(self, target: Target) -> Iterator[tuple[list[str], list[tuple[str, Glob]]]]:
        return ((target.parameters[key], globs) for key, globs in self._query.items())


class _Endpoint:
    def __init__(self, where: Where, given: Endpoint) -> None:
        self.name, self.given, self.host = ".".join(where), given, given.host or ""
        self.inspected, self.enforced = given.protocol == "rest", given.enforcement == "enforce"
        self.specificity = len(given.path.replace("*", "").strip("/"))
        self.networks = [ip_network(text) for text in given.allowed_ips]
        self._host, self._ports = host_glob(self.host), {given.port, *given.ports}
        self.allows = [
            *(_Rule(f"{self.name}.rules.{n}", rule.allow) for n, rule in enumerate(given.rules)),
            *(
                _Rule(f"{self.name}.access", Matcher(method=method, path="/**"))
                for method in _PRESETS.get(given.access or "", ())
            ),
        ]
        self.denies = [
            _Rule(f"{self.name}.deny_rules.{n}", rule) for n, rule in enumerate(given.deny_rules)
        ]

    def covers(self, destination: Destination) -> bool:
        return destination.port in self._ports and self._host.matches(destination.host.split("."))


class Route:
    """The endpoints that match one destination. Where they differ, the strictest counts."""

    def __init__(self, destination: Destination, endpoints: list[_Endpoint]) -> None:
        self.destination, self._endpoints, self.rule = destination, endpoints, endpoints[0].name
        self.inspected = any(each.inspected for each in endpoints)
        self.skips_tls = all(each.given.tls == "skip" for each in endpoints)
        self.is_tcp = all(each.given.protocol == "tcp" for each in endpoints)
        self.reach = Reach(
            private=any("*" not in each.host or each.networks for each in endpoints),
            inside=tuple(each.networks for each in endpoints if each.networks),
        )

    def decide(self, method: str, target: Target) -> Allowed:
        """Raises `Refusal`."""
        method, asked = method.upper(), f"{method} {target.path}"
        matching = [each for each in self._endpoints if in_scope(each.given.path, target)]
        inspected = [each for each in matching if each.inspected]
        most = max((each.specificity for each in inspected), default=0)
        chosen = [each for each in inspected if each.specificity == most]
        if not matching:
            raise Refusal("policy_denied", f"no endpoint's path covers {target.path}")
        lenient = all(each.given.allow_encoded_slash for each in chosen or matching)
        if target.has_encoded_slash and not lenient:
            why = "the path has %2F, and the endpoint lacks allow_encoded_slash"
            raise Refusal("policy_denied", why, (chosen or matching)[0].name)
        denials = [(e, rule) for e in inspected for rule in e.denies if rule.denies(method, target)]
        if denials:
            involved = [*chosen, *(endpoint for endpoint, _ in denials)]
            return _broken(involved, denials[0][1].name, f"a deny rule matches {asked}")
        allowing = [
            *(rule.name for each in chosen for rule in each.allows if rule.allows(method, target)),
            *(each.name for each in matching if not each.inspected),
        ]
        if allowing:
            return Allowed(allowing[0])
        return _broken(chosen, chosen[0].name, f"no rule allows {asked}")


def _broken(endpoints: list[_Endpoint], rule: str, why: str) -> Allowed:
    if any(each.enforced for each in endpoints):
        raise Refusal("policy_denied", why, rule)
    return Allowed(rule, why)


class Policy:
    """It never changes, so sandboxes with the same document may share one."""

    def __init__(self, data: bytes, name: str, ignore_binaries: bool) -> None:
        """Raises `InvalidInput` if it is malformed."""
        document = Document(name, as_text(data, name), most_values=MAX_VALUES, keep_blanks=True)
        self.file = document.read(PolicyFile)
        self.problems = {
            ".".join(where): document.at(where, why)
            for where, why in self.file.unenforceable(ignore_binaries)
        }
        """For each field that cannot be enforced, why. With any, nothing is allowed."""
        self._endpoints = [_Endpoint(*each) for each in self.file.endpoints()]

    def route(self, destination: Destination) -> Route:
        """Raises `Refusal`."""
        for field, why in self.problems.items():
            raise Refusal("policy_denied", f"the policy cannot be enforced: {why}", field)
        if endpoints := [each for each in self._endpoints if each.covers(destination)]:
            return Route(destination, endpoints)
        raise Refusal("policy_denied", f"no endpoint allows {destination}")

    def intercepted(self) -> set[str]:
        """The addresses and domains under which the proxy may need a certificate."""
        hosts = (each.host for each in self._endpoints if each.given.tls != "skip" and each.host)
        return {
            host.rpartition("*")[2].partition(".")[2] if "*" in host else host for host in hosts
        }

    def overlaps(self) -> Iterator[tuple[str, str]]:
        """Each endpoint without inspection that allows what an inspected one would not."""
        for open_one in (each for each in self._endpoints if not each.inspected):
            given = open_one.given
            places = [Destination(open_one.host, port) for port in given.ports or [given.port or 0]]
            for other in self._endpoints:
                if other.inspected and any(map(other.covers, places)):
                    yield open_one.name, other.name
