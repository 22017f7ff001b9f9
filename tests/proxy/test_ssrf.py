"""The resolver and the dialer are fakes, so nothing here connects anywhere."""

import pytest

from coordinator import SigningKey, Unavailable
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.rules import Policy
from coordinator.proxy.supervisor.dialer import Dialer
from coordinator.proxy.supervisor.settings import Settings
from tests.proxy.test_policy import document

PUBLIC = "93.184.216.34"
NAME = "api.example.com"
SERVICE = {"address": "10.9.0.3:8443", "key": str(SigningKey.generate().public)}


async def dialled(addresses, port=443, endpoint=None, servers=("kafka.internal", 9092), **settings):
    """The addresses that were dialled, or the refusal's code."""
    names, calls = {NAME: addresses, "kafka.internal": ["10.9.0.1"]}, []

    async def resolve(host):
        return names.pop(host, [])  # a second lookup would find nothing

    async def connect(address, _port):
        calls.append(address)
        if address == addresses[0] != addresses[-1]:
            raise ConnectionRefusedError

    async def own_servers():
        return [servers]

    dialer = Dialer(
        Settings(version=1, credentials=SERVICE, **settings), own_servers, resolve, connect
    )
    await dialer.learn_own_servers()
    policy = Policy(document({"host": NAME, "port": port} | (endpoint or {})).encode(), "p", False)
    destination = Destination(NAME, port)
    try:
        await dialer.dial(policy.route(destination, await dialer.resolve(destination)))
    except ProxyError as refusal:
        return calls or refusal.code
    return calls


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "127.8.8.8", "0.0.0.0", "169.254.169.254", "224.0.0.1", "100.100.100.200"),
        *("::", "::1", "fe80::1%eth0", "::ffff:127.0.0.1", "::ffff:a9fe:a9fe", "::7f00:1"),
        *("64:ff9b::a9fe:a9fe", "2002:7f00:1::", "fd00:ec2::254"),
    ],
)
async def test_one_blocked_address_among_good_ones_refuses_them_all(address):
    everything = {"allowed_ips": ["0.0.0.0/0", "::/0"]}
    assert await dialled([PUBLIC, address]) == "ssrf_denied"
    assert await dialled([address], endpoint=everything) == "ssrf_denied"


async def test_only_the_checked_addresses_are_dialled_in_turn():
    assert await dialled([PUBLIC, "2606:2800::1"]) == [PUBLIC, "2606:2800::1"]
    assert await dialled([]) == "upstream_failed"


@pytest.mark.parametrize("address", ["10.1.2.3", "100.64.0.1", "fd12::1", "::ffff:192.168.0.1"])
async def test_an_exact_host_may_be_private_and_a_wildcard_may_not(address):
    assert await dialled([address]) == [address.removeprefix("::ffff:")]
    assert await dialled([address], endpoint={"host": "*.example.com"}) == "ssrf_denied"


async def test_allowed_ips_must_hold_every_address_and_let_a_wildcard_in():
    inside = {"host": "*.example.com", "allowed_ips": ["10.1.0.0/16"]}
    assert await dialled(["10.1.2.3"], endpoint=inside) == ["10.1.2.3"]
    assert await dialled(["10.1.2.3", PUBLIC], endpoint=inside) == "ssrf_denied"


@pytest.mark.parametrize("port", [2379, 2380, 6443, 10250, 10255])
async def test_control_plane_ports_are_blocked_on_private_addresses(port):
    assert await dialled(["10.1.2.3"], port) == "ssrf_denied"
    assert await dialled([PUBLIC], port) == [PUBLIC]


async def test_our_own_servers_are_denied_under_any_name_and_even_by_an_alias():
    assert await dialled(["10.9.0.1"], 9092) == "ssrf_denied"
    assert await dialled(["10.9.0.3"], 8443) == "ssrf_denied"
    assert await dialled([PUBLIC], 9092, aliases={NAME: "10.9.0.1"}) == "ssrf_denied"
    assert await dialled(["10.9.0.2"], 9092) == ["10.9.0.2"]
    with pytest.raises(Unavailable, match=r"cannot resolve gone\.internal"):
        await dialled([PUBLIC], servers=("gone.internal", 9092))


@pytest.mark.parametrize(
    "entry",
    [
        *("**.example.com", f"{NAME}:443", "API.example.com.", "93.184.0.0/16", f"{PUBLIC}:443"),
        *("93.184.0.0/16:443", "::ffff:93.184.0.0/112", f"[::ffff:{PUBLIC}]:443"),
    ],
)
async def test_the_operators_deny_list(entry):
    assert await dialled([PUBLIC], deny=[entry]) == "ssrf_denied"
    assert await dialled([PUBLIC], deny=[f"{PUBLIC}:80", "[::1]:443", "other.example"]) == [PUBLIC]


@pytest.mark.parametrize(
    "entry",
    ["10.0.0", "10.0.0.*", "010.0.0.1", "10.0.0.1/8", "https://a.example", "a.example/admin"],
)
def test_a_deny_entry_that_could_never_match_is_refused(entry):
    with pytest.raises(ValueError, match=r"deny\.0"):
        Settings(version=1, credentials=SERVICE, deny=[entry])


async def test_an_alias_may_be_on_loopback():
    assert await dialled([PUBLIC], aliases={NAME: "127.0.0.1"}) == ["127.0.0.1"]
