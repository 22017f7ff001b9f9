"""A compiled policy, and the endpoints that it has for a destination.

The default is to deny. A connection needs an endpoint with its host and port, or one with no host
whose `allowed_ips` hold every address of the host. An entry with `binaries` counts only for them.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice

from coordinator import InvalidInput
from coordinator.documents import Document
from coordinator.files import as_text
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.confinement import Binaries, ConfinedSections
from coordinator.proxy.policy.endpoints import CompiledEndpoint
from coordinator.proxy.policy.globs import StepBudget
from coordinator.proxy.policy.hosts import Destination, Ip, host_glob
from coordinator.proxy.policy.routes import Route
from coordinator.proxy.policy.schema import FieldPath, Middleware, PolicyFile
from coordinator.proxy.wire.messages import Program

MAX_POLICY_BYTES = 256 * 1024
MAX_VALUES = 60_000
MAX_EXPANDED_CHARS = 512 * 1024
MAX_PROBLEMS = 100
STEPS_PER_ENDPOINT = 4
STEPS_PER_NETWORK = 16
"""Each is compared with every address that the destination resolves to."""


class _SelectedMiddleware:
    def __init__(self, name: str, spec: Middleware) -> None:
        self.name, self.spec = name, spec
        self._include = [*map(host_glob, spec.endpoints.include)]
        self._exclude = [*map(host_glob, spec.endpoints.exclude)]

    def covers(self, host: str, budget: StepBudget) -> bool:
        included = any(glob.matches(host, budget) for glob in self._include)
        return included and not any(glob.matches(host, budget) for glob in self._exclude)


class Policy:
    """It never changes, so sandboxes with the same document may share one."""

    def __init__(
        self, data: bytes, name: str, ignore_binaries: bool, middlewares: Collection[str] = ()
    ) -> None:
        """Raise `InvalidInput` if the document is malformed or over a limit.

        `middlewares` are the names that the operator has registered. `ignore_binaries` applies
        only to a sandbox with a sidecar, which cannot tell programs apart.
        """
        limits = {"most_values": MAX_VALUES, "most_chars": MAX_EXPANDED_CHARS}
        document = Document(name, as_text(data, name), keep_blanks=True, **limits)
        self.file = document.read(PolicyFile)
        self.endpoints = [CompiledEndpoint(n, *e) for n, e in enumerate(self.file.endpoints())]
        self._by_host: dict[str, list[CompiledEndpoint]] = {}
        for endpoint in self.endpoints:
            self._by_host.setdefault(endpoint.host, []).append(endpoint)
        self._hostless = self._by_host.pop("", [])
        self._hostless_ports = {port for each in self._hostless for port in each.ports}
        self._wildcards = {host: host_glob(host) for host in self._by_host if "*" in host}
        listed = sorted(self.file.network_middlewares.items(), key=lambda item: item[1].order)
        self._middlewares = [_SelectedMiddleware(*item) for item in listed]
        self._ignore_binaries = ignore_binaries
        general = _first(document, chain(self.file.unenforceable(middlewares), self._unseen()))
        binaries = () if ignore_binaries else self.file.unenforceable_by_a_sidecar()
        self._problems = {False: general | _first(document, binaries), True: general}
        self.malformed_sections: str | None = None
        try:
            sections = document.read(ConfinedSections)
        except InvalidInput as error:
            sections, self.malformed_sections = ConfinedSections(), str(error)
            self._problems[True] = {"": str(error)}
        self.confinement, self.binaries = sections.confinement(), Binaries(sections)

    def problems(self, confined: bool) -> dict[str, str]:
        """Return why each of the first unenforceable fields is so. With any, nothing is allowed."""
        return self._problems[confined]

    def depends_on_addresses(self, destination: Destination) -> bool:
        return destination.port in self._hostless_ports

    def route(
        self, destination: Destination, addresses: Sequence[Ip] = (), program: Program | None = None
    ) -> Route:
        """Return the endpoints for a destination, or raise `ProxyError`.

        `program` is None if the sandbox has a sidecar.
        """
        for field, why in self.problems(program is not None).items():
            raise ProxyError("policy_denied", f"the policy cannot be enforced: {why}", field)
        budget = StepBudget()
        endpoints = self.endpoints_for(destination, budget)
        hostless = [each for each in self._hostless if addresses and destination.port in each.ports]
        budget.spend(STEPS_PER_NETWORK * sum(len(e.networks) for e in (*endpoints, *hostless)))
        for each in hostless:
            if all(any(address in network for network in each.networks) for address in addresses):
                endpoints.append(each)
        if not endpoints:
            raise ProxyError("policy_denied", f"no endpoint allows {destination}")
        entries = {
            e for e in {each.entry for each in endpoints} if self._admits(e, program, budget)
        }
        if not entries:
            who = (program and program.path) or "this program"
            doubt = f": {program.doubt}" if program and program.doubt else ""
            rule = f"network_policies.{endpoints[0].entry}.binaries"
            raise ProxyError("policy_denied", f"{who} may not reach {destination}{doubt}", rule)
        endpoints = [each for each in endpoints if each.entry in entries]
        selected = [
            (m.name, m.spec) for m in self._middlewares if m.covers(destination.host, budget)
        ]
        return Route(destination, endpoints, addresses, selected, program)

    def may_allow(self, host: str, is_guess: bool) -> bool:
        """Return whether an endpoint could cover a name. One with no host covers no guess."""
        budget = StepBudget()
        named = host in self._by_host or any(
            g.matches(host, budget) for g in self._wildcards.values()
        )
        return named or bool(self._hostless and not is_guess)

    def _admits(self, entry: str, program: Program | None, budget: StepBudget) -> bool:
        if self.file.network_policies[entry].binaries is None:
            return True
        if program is None:
            return self._ignore_binaries
        return self.binaries.lists(entry, program.names, budget)

    def endpoints_for(self, destination: Destination, budget: StepBudget) -> list[CompiledEndpoint]:
        """Return the endpoints whose hosts match a destination, in the file's order."""
        host, port = destination
        hosts = {host, *(text for text, g in self._wildcards.items() if g.matches(host, budget))}
        named = [endpoint for each in hosts for endpoint in self._by_host.get(each, ())]
        budget.spend(STEPS_PER_ENDPOINT * len(named))
        return sorted((each for each in named if port in each.ports), key=lambda e: e.number)

    @cached_property
    def intercepted(self) -> set[str]:
        """The addresses and domains under which the proxy may need a certificate."""
        hosts = (each.host for each in self.endpoints if each.host and not each.relayed)
        return {h.rpartition("*")[2].partition(".")[2] if "*" in h else h for h in hosts}

    @property
    def intercepts_any_host(self) -> bool:
        """Whether it needs certificates for hosts that it does not name."""
        return any(not each.relayed for each in self._hostless)

    def _unseen(self) -> Iterator[tuple[FieldPath, str]]:
        """Yield the required middlewares that cover a host whose traffic is only relayed."""
        required = [each for each in self._middlewares if each.spec.on_error == "fail_closed"]
        relayed = {each.host: each.name for each in self.endpoints if each.relayed}
        for middleware in required:
            for host, name in relayed.items():
                if middleware.covers(host, StepBudget()):
                    why = f"it cannot see the traffic of {name}, which is relayed untouched"
                    yield ("network_middlewares", middleware.name), why
                    break


def _first(document: Document, problems: Iterable[tuple[FieldPath, str]]) -> dict[str, str]:
    return {".".join(path): document.at(path, why) for path, why in islice(problems, MAX_PROBLEMS)}
