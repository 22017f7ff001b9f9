"""A company's own forward proxy as the way out."""

from ipaddress import ip_address

import pytest

from coordinator import InvalidInput
from coordinator.dev.local.processes import HOST
from coordinator.files import write_durably
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.supervisor.settings import Settings, UpstreamProxy
from coordinator.proxy.supervisor.upstream_proxy import ForwardProxy
from tests.proxy.conftest import BEARER, NAME, SECRET
from tests.proxy.servers import company_proxy
from tests.proxy.test_ssrf import SERVICE


@pytest.fixture
async def company(proxy):
    async with company_proxy(proxy.folder) as (way_out, targets):
        proxy.settings = {"upstream_proxy": way_out}
        yield targets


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
