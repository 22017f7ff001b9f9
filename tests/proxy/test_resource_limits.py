"""No tenant's policy or request can take more than a bounded share of a replica."""

import asyncio
import ssl
import threading
import time

import pytest

from coordinator import InvalidInput
from coordinator.proxy.credentials.providers import Providers
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.parser_pool import ParserPool
from coordinator.proxy.policy.globs import MAX_STEPS, StepBudget
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.notes import MAX_NOTES, notes_on
from coordinator.proxy.policy.rules import Policy
from coordinator.proxy.policy.targets import Target
from coordinator.proxy.supervisor.scheduler import FairScheduler
from coordinator.proxy.supervisor.settings import SandboxLimits, Settings
from coordinator.proxy.supervisor.throttle import Budget, Throttle, WorkspaceBudget
from tests.proxy.conftest import NAME

HEAD = "version: 1\nnetwork_policies:\n"
REST = "host: api.example.test, port: 443, protocol: rest"
JAVAS_LARGEST_HANDSHAKE_MESSAGE = 32 * 1024


def policy_of(endpoints):
    return Policy(f"{HEAD}  a:\n    endpoints: [{endpoints}]\n".encode(), "p", False)


def route_denying(rules):
    policy = policy_of(f"{{{REST}, access: full, deny_rules: [{rules}]}}")
    return policy.route(Destination("api.example.test", 443))


def test_a_policy_is_bounded_by_its_size_with_aliases_expanded():
    with pytest.raises(InvalidInput, match="with its aliases expanded"):
        route_denying(f"&r {{method: GET, path: '/*{'?' * 1000}b*'}}{',*r' * 1499}")
    patterns = f"&p '{'.'.join('*' * 512)}'{',*p' * 999}"
    rule = f"&r {{allow: {{method: GET, path: /, query: {{q: {{any: [{patterns}]}}}}}}}}"
    with pytest.raises(InvalidInput, match="with its aliases expanded"):
        policy_of(f"{{{REST}, rules: [{rule}{',*r' * 47}]}}")
    with pytest.raises(InvalidInput, match="wildcards"):
        route_denying(f"&r {{method: GET, path: '{'/*' * 100}'}}{',*r' * 300}")


@pytest.mark.parametrize("path", ["/*[a][a][a][b]*", f"/*{'a' * 90}ba{'a' * 8}*"])
def test_a_decision_that_would_cost_too_much_is_a_denial(path):
    route = route_denying(f"&r {{method: GET, path: '{path}'}}{',*r' * 999}")
    assert route.decide("GET", Target("/aa"))
    with pytest.raises(ProxyError, match="too much work"):
        route.decide("GET", Target("/" + "a" * 16_000))


@pytest.mark.parametrize("path", ["/" + "a" * 16_000, "/repos" + f"/{'a' * 125}" * 127])
@pytest.mark.parametrize("rule", ["/repos/org{}/*/hooks/**", "/**/file{}.json", "/*key{}*"])
def test_a_thousand_ordinary_rules_decide_a_long_path_within_the_budget(rule, path, monkeypatch):
    spent, spend = [], StepBudget.spend
    route = route_denying(
        ",".join(f"{{method: GET, path: '{rule.format(n)}'}}" for n in range(1000))
    )
    monkeypatch.setattr(StepBudget, "spend", lambda self, n: (spent.append(n), spend(self, n)))
    assert route.decide("GET", Target(path)).rule.endswith(".access")
    assert 1000 <= sum(spent) <= MAX_STEPS
    with pytest.raises(ProxyError, match="a deny rule matches"):
        route.decide("GET", Target(rule.format(999).replace("**", "x").replace("*", "x")))


async def test_a_workspace_pays_for_a_costly_decision_and_its_neighbour_does_not(monkeypatch):
    scheduler, cpu_s, order = FairScheduler(), [0], []
    noisy, quiet = (
        Throttle(scheduler, Budget(SandboxLimits()), WorkspaceBudget(name, SandboxLimits()))
        for name in "ab"
    )
    monkeypatch.setattr(time, "thread_time", lambda: cpu_s[0])

    async def decide(throttle, cost_s):
        def work():
            cpu_s[0] += cost_s
            order.append(throttle)

        await throttle.decide(work)

    flood = asyncio.gather(*(decide(noisy, 100) for _ in range(50)))
    await asyncio.gather(*(decide(quiet, 0) for _ in range(50)))
    flood.cancel()
    await asyncio.gather(flood, return_exceptions=True)
    assert (order.count(noisy), order.count(quiet)) == (1, 50)


async def test_one_workspaces_parsing_holds_up_only_its_own():
    started, finish, parsed = threading.Event(), threading.Event(), []

    def parse(document):
        parsed.append(document)
        if document == b"slow":
            started.set()
            finish.wait()
        return document

    parsers = ParserPool(parse, 8)
    try:
        abandoned = asyncio.create_task(parsers.load("loud", b"slow"))
        await asyncio.to_thread(started.wait)
        abandoned.cancel()
        await asyncio.wait([abandoned])
        waiting = [asyncio.create_task(parsers.load("loud", b"%d" % n)) for n in range(50)]
        await asyncio.sleep(0)
        assert await parsers.load("quiet", b"quick") == b"quick"
        assert parsed == [b"slow", b"quick"]
    finally:
        finish.set()
    assert len(await asyncio.gather(*waiting)) == 50


def test_overlapping_endpoints_make_few_notes():
    pair = f"&o {{host: api.example.test, port: 443}},&i {{{REST}, access: full}}"
    notes = notes_on(policy_of(pair + ",*o,*i" * 511))
    assert (len(notes), "there may be more" in notes[-1]) == (MAX_NOTES + 1, True)


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (Settings.read, f"deny: [{'{},' * 3000}]", "deny.0: "),
        (Settings.read, f"deny: [{'bücher.example,' * 3000}]", "use xn-- names"),
        (Settings.read, f"deny: [{'a.example,' * 20_000}]", "10000 values"),
        (Providers.read, f"providers: {{{','.join(f'p{n}: 1' for n in range(9999))}}}", "p0: "),
    ],
    ids=["bad items", "international hosts", "too many values", "bad entries"],
)
def test_an_operators_file_is_refused_at_its_first_mistake(tmp_path, read, text, cause):
    (file := tmp_path / "file").write_text(f"version: 1\n{text}")
    with pytest.raises(InvalidInput, match=cause) as refused:
        read(file)
    assert len([line for line in str(refused.value).splitlines() if "credentials" not in line]) == 1


async def test_each_of_4000_hosts_gets_a_chain_that_java_and_a_strict_client_accept(proxy):
    hosts = [f"service-{n}.eu.example.test" for n in range(4000)]
    listed = "".join(
        f"    - {{host: {host}, port: {proxy.tls_port}}}\n" for host in [*hosts, "'*.wild.test'"]
    )
    tried = [hosts[0], hosts[1], hosts[2500], hosts[-1], "a.wild.test"]
    await proxy.start(f"{HEAD}  a:\n    endpoints:\n{listed}", aliases=tried)
    trust = ssl.create_default_context(cafile=proxy.bundle)
    trust.verify_flags |= ssl.VERIFY_X509_STRICT
    for host in tried:
        _, writer = await proxy.tunnel(proxy.tls_port, host)
        await writer.start_tls(trust, server_hostname=host)
        chain = writer.get_extra_info("ssl_object")._sslobj.get_unverified_chain()
        assert sum(len(each.public_bytes()) for each in chain) < JAVAS_LARGEST_HANDSHAKE_MESSAGE


async def test_a_failure_to_get_a_certificate_is_logged_with_its_cause(proxy, caplog):
    await proxy.start()
    (proxy.folder / "roots.json").write_text("{}")
    reader, writer = await proxy.connect()
    writer.write(f"CONNECT {NAME}:{proxy.tls_port} HTTP/1.1\r\nHost: a\r\n\r\n".encode())
    assert b" 500 " in await reader.readline()
    assert f"got no certificate for {NAME}: the credential service's log says why" in caplog.text
    assert "roots.json is damaged" in caplog.text
