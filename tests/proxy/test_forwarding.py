"""The upstream gets what the agent sent, or the agent gets a refusal."""

import asyncio
import socket
import ssl

import pytest

from coordinator.proxy import certificates
from tests.proxy.conftest import BEARER, NAME, PLACEHOLDER, SECRET, chunk, response

FULL = {"protocol": "rest", "access": "full"}
CHUNKED = "Transfer-Encoding: chunked"


async def test_a_read_only_endpoint_blocks_a_delete_by_default(proxy):
    await proxy.start(protocol="rest", access="read-only")
    assert (await proxy.call("DELETE /db", BEARER)).refusal.startswith("403 policy_denied")
    assert proxy.seen == []


@pytest.mark.parametrize("endpoint", [{}, FULL], ids=["not inspected", "rest"])
async def test_a_target_arrives_as_it_was_written(proxy, endpoint):
    await proxy.start(**endpoint)
    targets = ["/bucket/report;v2.csv", "/bucket/dir//key", "/%7e%41/a|b[0]?x=%zz;y&&", "/a?"]
    if not endpoint:
        targets += ["/@scope%2fpkg", "/a/../b/./c", "/100%"]
    for target in targets:
        assert (await proxy.call(f"DELETE {target}")).head.status_code == 200
    assert [request.head.target.decode() for request in proxy.seen] == targets
    logged = [each["http_request"]["url"]["path"] for each in proxy.decisions]
    assert logged == [target.partition("?")[0] for target in targets]


@pytest.mark.parametrize(
    ("endpoint", "headers", "cause"),
    [
        ({}, ("Connection: Upgrade", "Upgrade: SPDY/3.1"), "only a WebSocket upgrade"),
        (FULL, ("X_HTTP_Method_Override: DELETE",), "could override"),
        (FULL, ("X-Original-URL: /admin",), "could override"),
    ],
)
async def test_what_cannot_be_passed_on_is_refused_and_logged_as_denied(
    proxy, endpoint, headers, cause
):
    await proxy.start(**endpoint)
    refusal = (await proxy.call("GET /", *headers)).refusal
    assert (refusal[:3], cause in refusal, proxy.seen) == ("403", True, [])
    assert [each["action"] for each in proxy.decisions] == ["Denied"]


async def test_trailers_pass_in_both_directions(proxy):
    await proxy.start(**FULL)
    proxy.answer = f"HTTP/1.1 200 OK\r\n{CHUNKED}\r\n\r\n0\r\nStatus: done\r\n\r\n".encode()
    body = chunk(b"abc") + b"0\r\nChecksum: 123\r\n\r\n"
    answer = await proxy.call("PUT /a", CHUNKED, "Trailer: Checksum", "TE: trailers", body=body)
    [request] = proxy.seen
    assert (request.body, request.trailers) == (b"abc", {b"checksum": b"123"})
    assert (request.headers[b"trailer"], request.headers[b"te"]) == (b"Checksum", b"trailers")
    assert answer.trailers == {b"status": b"done"}


@pytest.mark.parametrize("trailer", ["X-HTTP-Method: DELETE", "Host: b", f"Api-Key: {PLACEHOLDER}"])
async def test_a_trailer_that_could_change_the_request_is_refused_before_it_ends(proxy, trailer):
    await proxy.start(**FULL)
    answer = await proxy.call("PUT /a", CHUNKED, body=f"0\r\n{trailer}\r\n\r\n".encode())
    assert ("trailer" in answer.refusal, proxy.seen) == (True, [])
    assert proxy.decisions[-1]["action"] == "Denied"


async def test_the_response_arrives_after_the_agent_shuts_down_its_side(proxy):
    await proxy.start(**FULL)
    proxy.answer = response(b"hello")
    pending = await proxy.send("GET /")
    pending.writer.write_eof()
    assert (await (await pending.start()).read()).body == b"hello"

    def over_tls():
        with socket.create_connection(proxy.address) as plain:
            plain.sendall(f"CONNECT {NAME}:{proxy.tls_port} HTTP/1.1\r\nHost: a\r\n\r\n".encode())
            plain.recv(1024)
            trust = ssl.create_default_context(cafile=proxy.bundle)
            with trust.wrap_socket(plain, server_hostname=NAME) as secured:
                secured.sendall(f"GET / HTTP/1.1\r\nHost: {NAME}:{proxy.tls_port}\r\n\r\n".encode())
                socket.socket.shutdown(secured, socket.SHUT_WR)
                return secured.makefile("rb").read()

    assert (await asyncio.to_thread(over_tls)).endswith(b"hello")


async def test_tcp_is_relayed_with_its_tls_untouched(proxy):
    await proxy.start(protocol="tcp")
    _, writer = await proxy.tunnel(proxy.tls_port)
    trust = ssl.create_default_context(cafile=proxy.folder / "upstream.pem")
    trust.set_alpn_protocols(["h2"])
    await writer.start_tls(trust, server_hostname=NAME)
    assert writer.get_extra_info("ssl_object").selected_alpn_protocol() == "h2"


async def test_a_placeholder_stands_only_in_three_headers_by_default(proxy):
    await proxy.start()
    for name in ("Authorization", "x-api-key", "API-KEY"):
        await proxy.call("GET /", f"{name}: {PLACEHOLDER}")
        assert proxy.seen.pop().headers[name.lower().encode()] == SECRET.encode()
    for place, request in {
        "the path": [f"GET /{PLACEHOLDER}"],
        "the query": [f"GET /?key={PLACEHOLDER.replace(':', '%3a')}"],
        "the User-Agent header": ["GET /", BEARER, f"User-Agent: {PLACEHOLDER}"],
        "the Cookie header": ["GET /", f"Cookie: a={PLACEHOLDER}"],
    }.items():
        told = f"403 credential_endpoint_mismatch: TOKEN may not stand in {place};"
        assert (await proxy.call(*request)).refusal.startswith(told)
    assert proxy.seen == []


async def test_a_provider_allows_other_places_one_by_one(proxy):
    await proxy.start()
    proxy.provide(placeholder_in={"headers": ["Private-Token"], "query": True})
    await proxy.call(f"GET /?key={PLACEHOLDER}", f"private-token: {PLACEHOLDER}")
    [request] = proxy.seen
    assert request.head.target == b"/?key=sk-live%2F4fT9%2BxQ2mZ7%3DpL0aa"
    assert request.headers[b"private-token"] == SECRET.encode()
    for refused in ([f"GET /{PLACEHOLDER}"], ["GET /", BEARER]):
        assert (await proxy.call(*refused)).head.status_code == 403


async def test_a_secret_stays_inside_its_path_however_the_upstream_reads_it(proxy):
    await proxy.start()
    proxy.provide(path="/repos/acme/**")
    outside = ["/repos/acme/../b", "/repos/acme/%2e%2e/b", "/repos/acme/..;/b", "/repos/acme;x/a"]
    outside += ["/repos/acme/a%2f..%2f..%2fb", "/repos//acme/a", "/repos/acmeb"]
    for _ in ("before the secret is borrowed", "and after"):
        for path in outside:
            assert (await proxy.call(f"GET {path}", BEARER)).head.status_code in (400, 403)
        assert (await proxy.call("GET /repos/acme/a;v2", BEARER)).head.status_code == 200
    assert [request.head.target for request in proxy.seen] == [b"/repos/acme/a;v2"] * 2
    proxy.provide(path="/repos/{owner}/**")
    assert (await proxy.call("GET /", BEARER)).head.status_code == 500


async def test_an_upstream_with_no_key_identifiers_is_reached_and_still_verified(
    proxy, monkeypatch
):
    def as_python_3_13(*arguments, make=ssl.create_default_context, **options):
        context = make(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_python_3_13)
    monkeypatch.setattr(certificates, "_ids", lambda *_: [])
    await proxy.start()
    proxy.answer = response(b"", "Connection: close")
    assert (await proxy.call("GET /", tls=True)).head.status_code == 200
    stranger = proxy.issuer._replace(key=certificates.new_key())
    for issuer, name in ((proxy.issuer, "other.test"), (stranger, NAME)):
        proxy.holder.load(
            proxy.upstream_tls, certificates.for_host(issuer, name, proxy.holder.public)
        )
        assert "502 upstream_failed: no TLS" in (await proxy.call("GET /", tls=True)).refusal
