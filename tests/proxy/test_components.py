"""The parts of the proxy that need no cell."""

import asyncio
import base64
import socket
import ssl
import struct
import time
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import uvloop
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError

from coordinator import InvalidInput, SigningKey
from coordinator.dev.local.processes import HOST, free_port
from coordinator.proxy import certificates
from coordinator.proxy.credentials import roots
from coordinator.proxy.credentials.providers import Providers, fill
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.masking.masker import SentSecrets
from coordinator.proxy.policy.hosts import Destination, as_ip
from coordinator.proxy.policy.rules import Policy
from coordinator.proxy.supervisor import throttle as throttles
from coordinator.proxy.supervisor.guarded import Gate, GuardedStream
from coordinator.proxy.supervisor.placeholders import Placeholders
from coordinator.proxy.supervisor.scheduler import (
    TURNS_PER_ROUND,
    CpuAccounting,
    FairScheduler,
)
from coordinator.proxy.supervisor.settings import CONNECTION_BYTES, SandboxLimits, Settings
from coordinator.proxy.supervisor.throttle import Budget, Throttle, WorkspaceBudget
from coordinator.proxy.wire.channel import FIRST_WINDOW, Channel
from coordinator.proxy.wire.identity import TlsIdentity
from coordinator.proxy.wire.messages import SecretResponse
from coordinator.proxy.wire.sockets import listening
from coordinator.tasks import background
from tests.proxy.test_policy import document

GOLDEN = Path(__file__).parents[1] / "contract" / "golden" / "v1"
MARK = "openshell:resolve:env:"


async def fetch_secret(key):
    secret = {"TOKEN": "s/é t", "NESTED": f"{MARK}TOKEN"}[key]
    return SecretResponse(secret=secret, life_s=60, path="", in_path=True, in_query=True)


@pytest.fixture
def placeholders():
    return Placeholders(fetch_secret, SentSecrets(), "api.test")


def basic(pair):
    return "Basic " + base64.b64encode(pair.encode()).decode()


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        (f"{MARK}TOKEN", "s/é t"),
        (f"Bearer {MARK}v18446744073709551615_TOKEN", "Bearer s/é t"),
        (basic(f"me:{MARK}TOKEN"), basic("me:s/é t")),
        (basic(f"{MARK}TOKEN:"), basic("s/é t:")),
        (f"{MARK}NESTED", f"{MARK}TOKEN"),
        ("Basic ???é", "Basic ???é"),
    ],
)
async def test_placeholders_in_a_header(placeholders, given, sent):
    assert await placeholders.in_header(b"authorization", given.encode()) == sent.encode()


async def test_a_placeholder_in_a_target_is_escaped_and_one_elsewhere_is_refused(placeholders):
    target = f"/bot{MARK}TOKEN/x?key={MARK.replace(':', '%3A')}v2_TOKEN&a=b"
    assert await placeholders.in_target(target) == "/bots%2F%C3%A9%20t/x?key=s%2F%C3%A9%20t&a=b"
    with pytest.raises(ProxyError, match="whole value"):
        await placeholders.in_header(b"Api-Key", f"a=b; c={MARK}TOKEN".encode())


def test_no_id_escapes_its_folder_or_collides_with_another():
    ids = ["..", ".", "%2E%2E", "../x", "a/b", "a%2Fb", "{sandbox}", "x"]
    names = [fill("{workspace}", each, "x") for each in ids]
    assert len(set(names)) == len(ids)
    assert [name for name in names if "/" in name or not name.strip(".")] == []


def trusted(bundle, issuer, hosts, host):
    key = certificates.new_key()
    middle = certificates.intermediate(issuer, "replica", key.public_key(), hosts)
    leaf = certificates.for_host(certificates.Issuer(middle.subject, key), host, key.public_key())
    name = x509.IPAddress(as_ip(host)) if as_ip(host) else x509.DNSName(host)
    store = Store(x509.load_pem_x509_certificates(bundle.read_bytes()))
    try:
        return bool(PolicyBuilder().store(store).build_server_verifier(name).verify(leaf, [middle]))
    except VerificationError:
        return False


def test_an_intermediate_signs_only_for_what_the_policy_intercepts(tmp_path):
    issuer, bundle = roots.create(tmp_path).roots[0].issuer(), tmp_path / roots.BUNDLE
    endpoints = [{"host": h, "port": 443} for h in ("a.example.com", "*.eu.example.org", "8.8.8.8")]
    policy = document(*endpoints, {"host": "skipped.example", "port": 443, "tls": "skip"})
    hosts = Policy(policy.encode(), "p", False).intercepted
    for host in ("a.example.com", "x.eu.example.org", "8.8.8.8"):
        assert trusted(bundle, issuer, hosts, host)
        assert not trusted(bundle, issuer, set(), host)
    for host in ("b.example.com", "example.org", "8.8.4.4", "skipped.example"):
        assert not trusted(bundle, issuer, hosts, host)


def test_a_root_is_trusted_before_it_signs_and_until_its_intermediates_expire(tmp_path):
    [old], bundle = roots.create(tmp_path).roots, tmp_path / roots.BUNDLE
    stored, now = roots.rotate(tmp_path, timedelta(hours=2)), datetime.now(UTC)
    new = stored.signing(now + timedelta(hours=3))
    assert stored.signing(now) == old != new
    assert roots.retire(tmp_path, at_once=True) == stored
    assert all(trusted(bundle, root.issuer(), {"a.test"}, "a.test") for root in (old, new))

    *_, newest = roots.rotate(tmp_path, timedelta(0)).roots
    assert len(roots.retire(tmp_path, at_once=False).roots) == 3
    assert roots.retire(tmp_path, at_once=True).roots == (newest,)
    assert not trusted(bundle, old.issuer(), {"a.test"}, "a.test")
    with pytest.raises(InvalidInput, match="never overwritten"):
        roots.create(tmp_path)


def test_the_golden_files_open(tmp_path):
    assert Settings.read(GOLDEN / "supervisor.yaml").limits.sandbox.connections == 64
    assert Providers.read(GOLDEN / "credentials.yaml").providers["github"].key == "GITHUB_TOKEN"
    (tmp_path / roots.ROOTS).write_bytes((GOLDEN / roots.ROOTS).read_bytes())
    (tmp_path / roots.ROOTS).chmod(0o600)
    assert "root" in roots.Roots.read(tmp_path).roots[0].issuer().name.rfc4514_string()


@asynccontextmanager
async def server(serve):
    key, address = SigningKey.generate(), Destination(HOST, free_port())
    identity = TlsIdentity(key)

    async def answer(stream):
        await serve(*await identity.answer(stream))

    async with listening(address, answer, 8):
        yield address, key.public


async def test_each_end_of_a_connection_must_hold_the_key_that_it_is_known_by():
    async def greet(stream, peer):
        await stream.send(peer.raw)
        await stream.receive()

    honest, victim = SigningKey.generate(), SigningKey.generate()
    async with server(greet) as (address, key):
        with await TlsIdentity(honest).dial(address, key) as stream:
            assert await stream.receive() == honest.public.raw
        with pytest.raises(ssl.SSLCertVerificationError):
            await TlsIdentity(honest).dial(address, victim.public)
        with await TlsIdentity(victim).dial(address, key) as stream:
            assert await stream.receive() == victim.public.raw
        honest.public = victim.public  # it claims that key, and signs with its own
        with await TlsIdentity(honest).dial(address, key) as stream, suppress(OSError):
            assert await stream.receive() == b""


def test_ending_a_socket_that_was_reset_is_no_fault():
    async def reset_and_end():
        address, accepted = Destination(HOST, free_port()), asyncio.Queue()

        async def keep(stream):
            await accepted.put(stream)
            await asyncio.Event().wait()

        async with listening(address, keep, 1):
            with socket.create_connection(address) as client:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                stream = await accepted.get()
            for step in (stream.receive, lambda: stream.send(b"x")):
                with pytest.raises(ConnectionResetError):
                    await step()
            stream.write_eof()

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(reset_and_end())


async def test_a_stream_that_nobody_reads_stops_its_sender_and_no_other_stream():
    opened = asyncio.Queue()

    async def accept(transport, _):
        await Channel(transport, is_supervisor=True).run(opened.put)

    async with server(accept) as (address, key):
        transport = await TlsIdentity(SigningKey.generate()).dial(address, key)
        channel = Channel(transport, is_supervisor=False)
        async with background(channel.run(None)):
            stalled, flowing = channel.open(), channel.open()
            flood = asyncio.create_task(stalled.send(bytes(10 * FIRST_WINDOW)))
            streams = [await opened.get(), await opened.get()]
            for _ in range(20):
                flowing.write(b"x" * 20_000)
                received = b""
                while len(received) < 20_000:
                    received += await streams[1].receive()
            assert (flood.done(), len(streams[0].inbox.data)) == (False, FIRST_WINDOW)
            streams[0].close()
            with pytest.raises(ConnectionResetError):
                await flood
        transport.close()


def turn_of(scheduler, name):
    return Throttle(scheduler, None, WorkspaceBudget(name, SandboxLimits())).wait_turn()


async def test_a_flood_of_work_holds_up_neither_the_loop_nor_another_workspace():
    scheduler, done = FairScheduler(CpuAccounting(cpu_s=float)), []

    async def work(workspace):
        await turn_of(scheduler, workspace)
        done.append(workspace)

    flood = asyncio.gather(*(work("loud") for _ in range(1000)))
    for rounds in range(1, 6):  # as a heartbeat would, it needs no turn
        await asyncio.sleep(0)
        assert len(done) <= rounds * TURNS_PER_ROUND
    before = len(done)
    await work("quiet")
    assert len(done) - before <= 2 * TURNS_PER_ROUND
    await flood
    assert len(done) == 1001


async def test_a_new_connection_waits_for_the_bytes_that_a_closed_one_wrote():
    limits = SandboxLimits(bytes_per_second=1 << 20)
    throttle = Throttle(FairScheduler(), Budget(limits), WorkspaceBudget("w", limits))
    sink, began = SimpleNamespace(write=len), time.monotonic()
    closed, new = (GuardedStream(sink, Gate(int), throttle, "bytes_sent", b"next") for _ in "12")
    closed.write(bytes(5 << 18))  # a quarter of a second beyond the burst
    paying = asyncio.create_task(closed.drain())
    await asyncio.sleep(0)
    paying.cancel()
    assert await new.receive() == b"next"
    assert time.monotonic() - began > 0.2


async def test_a_burst_of_connections_is_finished_a_few_at_a_time():
    throttle, under_way, most = (
        Throttle(FairScheduler(), Budget(SandboxLimits()), WorkspaceBudget("w", SandboxLimits())),
        set(),
        0,
    )

    async def connection(number):
        nonlocal most
        await throttle.wait_to_start()
        under_way.add(number)
        for _ in range(10):
            await throttle.wait_turn()
        most = max(most, len(under_way))
        under_way.remove(number)

    await asyncio.gather(*map(connection, range(500)))
    assert most < 30


def test_a_workspace_is_heavy_while_it_uses_over_a_fifth_of_the_loop():
    cpu_s, now = [0], time.monotonic()
    cpu = CpuAccounting(lambda: cpu_s[0])
    for noisy_s, heavy in ((0.05, {"loud"}), (0.015, set())):
        for _ in range(20):
            for workspace, used_s in (("loud", noisy_s), ("quiet", 0.01), (None, 0.04)):
                cpu.charge(workspace)
                cpu_s[0] += used_s
            cpu.update(now := now + 0.1)
        assert cpu.heavy == heavy


async def test_beside_a_light_workspace_a_heavy_one_gets_one_turn_in_each_round():
    cpu = CpuAccounting()
    cpu.heavy, cpu.update = {"loud"}, lambda now: None
    scheduler = FairScheduler(cpu)
    assert scheduler.try_take("quiet")
    turns = [asyncio.create_task(turn_of(scheduler, "loud")) for _ in range(100)]
    for _ in range(20):
        await asyncio.sleep(0)
        assert scheduler.try_take("quiet")
    assert 15 <= sum(turn.done() for turn in turns) <= 20
    await asyncio.gather(*turns)


@pytest.mark.parametrize("limit", [{"connections": 2}, {"buffer_bytes": 2 * CONNECTION_BYTES}])
async def test_a_workspaces_limit_spans_its_sandboxes_and_a_connection_waits_for_room(
    limit, monkeypatch
):
    workspace = WorkspaceBudget("w", SandboxLimits(**limit))
    one, other = (Throttle(FairScheduler(), Budget(SandboxLimits()), workspace) for _ in "12")
    with one.room() as held, other.room() as waiting, other.room() as late:
        await held.take(CONNECTION_BYTES, 1)
        with other.room() as brief:
            await brief.take(CONNECTION_BYTES, 1)
            taking = asyncio.create_task(waiting.take(CONNECTION_BYTES, 1))
            await asyncio.sleep(0)
            assert not taking.done()
        await taking
        monkeypatch.setattr(throttles, "WAIT_FOR_ROOM_S", 0)
        with pytest.raises(ProxyError, match="the workspace"):
            await late.take(CONNECTION_BYTES, 1)
    assert (workspace.connections, workspace.buffered, workspace.waiting) == (0, 0, 0)
