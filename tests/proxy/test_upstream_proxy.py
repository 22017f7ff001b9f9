"""A company's own forward proxy as the way out."""

import asyncio
import base64
from ipaddress import ip_address

import pytest

from coordinator import InvalidInput
from coordinator.dev.local.processes import HOST, free_port
from coordinator.files import write_durably
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.supervisor.settings import Settings, UpstreamProxy
from coordinator.proxy.supervisor.upstream_proxy import ForwardProxy
from tests.proxy.conftest import BEARER, NAME, SECRET, response
from tests.proxy.test_ssrf import SERVICE

LOGIN = b"Basic " + base64.b64encode(b"me:pass word")


@pytest.fixture
async def company(proxy):
    """A forward proxy that joins each tunnel to its port on loopback, and the tunnels' targets."""
    targets = []

    async def copy(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def serve(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if LOGIN not in head:
            writer.write(response(status="407 Who"))
            return writer.close()
        targets.append(target := head.split()[1].decode())
        if target.endswith(":25"):
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n220 hello\r\n")
            return writer.close()
        theirs = await asyncio.open_connection(HOST, int(target.rpartition(":")[2]))
        writer.write(b"HTTP/1.0 200 Connection established\r\n\r\n")
        return await asyncio.gather(
            copy(reader, theirs[1]), copy(theirs[0], writer), return_exceptions=True
        )

    write_durably(file := proxy.folder / "password", b"pass word\r\n")
    server = await asyncio.start_server(serve, HOST, port := free_port())
    way_out = {"url": f"http://{HOST}:{port}", "username": "me", "password_file": file}
    proxy.settings = {"upstream_proxy": way_out}
    yield targets
    server.close()


@pytest.mark.parametrize(("by", "named"), [("address", HOST), ("name", NAME)])
async def test_every_kind_of_connection_leaves_through_it(proxy, company, by, named):
    proxy.settings["upstream_proxy"]["connect_by"] = by
    await proxy.start(ports=[proxy.port, proxy.tls_port, 25])
    for tls in (False, True):
        assert (await proxy.call("GET /", BEARER, tls=tls)).head.status_code == 200
    reader, _ = await proxy.tunnel(25)
    assert await reader.readline() == b"220 hello\r\n"
    assert company == [f"{named}:{port}" for port in (proxy.port, proxy.tls_port, 25)]
    assert [sorted(request.headers.values())[0] for request in proxy.seen] == [
        f"Bearer {SECRET}".encode()
    ] * 2
    assert [len(request.headers) for request in proxy.seen] == [2, 2]


async def test_our_own_checks_come_first_and_a_bypass_goes_direct(proxy, company):
    proxy.settings["upstream_proxy"]["bypass"] = [f"{NAME}:{proxy.port}"]
    proxy.settings["deny"] = [f"{HOST}:{proxy.tls_port}"]
    await proxy.start()
    assert (await proxy.call("GET /")).head.status_code == 200
    assert ((await proxy.call("GET /", tls=True)).refusal[:15], company) == ("403 ssrf_denied", [])


async def test_a_refusal_is_named_and_nothing_goes_around_it(proxy, company):
    write_durably(proxy.folder / "password", b"wrong")
    await proxy.start()
    assert "the upstream proxy answered 407" in (await proxy.call("GET /")).refusal
    assert proxy.seen == []


def test_a_password_in_the_url_is_refused_and_not_repeated(tmp_path):
    way_out = "upstream_proxy: {url: 'http://me:hunter2@proxy.test:3128'}"
    (file := tmp_path / "settings").write_text(f"version: 1\ncredentials: {SERVICE}\n{way_out}")
    with pytest.raises(InvalidInput, match="password_file") as refused:
        Settings.read(file)
    assert "hunter2" not in str(refused.value)


def test_a_bypass_needs_every_address_of_a_name():
    proxy = ForwardProxy(UpstreamProxy(url="http://proxy.test:3128", bypass=["10.0.0.0/8"]), None)
    inside, outside = map(ip_address, ("10.0.0.1", "93.184.216.34"))
    asked = [proxy.serves(Destination(NAME, 443), each) for each in ([inside], [outside, inside])]
    assert asked == [False, True]
