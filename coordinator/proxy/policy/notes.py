"""Point out what a valid policy does that its author may not expect."""

from collections.abc import Iterator

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.endpoints import CompiledEndpoint
from coordinator.proxy.policy.globs import StepBudget
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.rules import Policy
from coordinator.proxy.policy.schema import RUNTIME_SECTIONS
from coordinator.proxy.policy.targets import Target

MAX_NOTES = 100
MAX_STEPS = 500_000
STEPS_PER_TARGET = 50


def notes_on(policy: Policy, confined: bool = False) -> list[str]:
    """Return at most `MAX_NOTES` notes, and a last one if the search stopped early."""
    found: list[str] = []
    try:
        for note in _notes(policy, confined, StepBudget(MAX_STEPS)):
            if len(found) == MAX_NOTES:
                break
            found.append(note)
        else:
            return found
    except ProxyError:
        pass
    return [*found, "the search for notes stopped here, so there may be more"]


def _notes(policy: Policy, confined: bool, budget: StepBudget) -> Iterator[str]:
    for name in () if confined else RUNTIME_SECTIONS:
        if getattr(policy.file, name) is not None:
            yield f"{name} is enforced by `coordinator run`, and not by a sidecar"
    if confined and policy.confinement.read_only is None:
        yield "with no filesystem_policy, the agent reads any file, and writes its workdir and /tmp"
    any_inspected = any(each.inspected for each in policy.endpoints)
    for endpoint in policy.endpoints:
        if not endpoint.host:
            yield f"{endpoint.name} has no host, so any name that an agent gives is looked up"
        if endpoint.family != "rest" and not endpoint.spec.path:
            yield f"{endpoint.name} has no path, so its calls may be sent to any path of the host"
        if endpoint.inspected:
            if not endpoint.enforced:
                yield f"{endpoint.name} only audits, so it forwards requests that break its rules"
            yield from _undenied_parents(endpoint, budget)
        elif any_inspected and (other := _inspected_by(policy, endpoint, budget)):
            yield f"{endpoint.name} is not inspected, but {other} is, and decides their requests"
    for key, entry in policy.file.network_policies.items():
        if entry.binaries is None:
            what = "so any program may use it; in OpenShell none may"
            yield f"network_policies.{key} has no binaries, {what}"
        elif not entry.binaries:
            yield f"network_policies.{key}.binaries is empty, so no program may use it"


def _inspected_by(policy: Policy, endpoint: CompiledEndpoint, budget: StepBudget) -> str | None:
    for port in endpoint.ports:
        for other in policy.endpoints_for(Destination(endpoint.host, port), budget):
            if other.inspected:
                return other.name
    return None


def _undenied_parents(endpoint: CompiledEndpoint, budget: StepBudget) -> Iterator[str]:
    for rule in endpoint.denies:
        path, method = rule.spec.path, rule.spec.method
        parent = path.removesuffix("/**")
        if parent in ("", path):
            continue
        budget.spend(STEPS_PER_TARGET + len(parent) + len(endpoint.denies))
        peers = [each for each in endpoint.denies if each.spec.query in ({}, rule.spec.query)]
        if any(each.spec.path == parent and each.covers_method(method) for each in peers):
            continue
        if not endpoint.first_match(peers, method, Target(parent.replace("?", "x")), budget):
            yield f"{endpoint.name}.{rule.name} denies {path}, which does not cover {parent} itself"
