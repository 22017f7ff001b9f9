"""Secrets in bodies, AWS signatures, and endpoints that name a provider or no host."""

import hashlib
import json
import ssl
from urllib.parse import parse_qs, quote

import pytest
from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from coordinator.files import write_durably
from coordinator.proxy.aws import region_of
from tests.proxy.conftest import BEARER, MASKED, NAME, PLACEHOLDER, SECRET, response
from tests.proxy.test_policy import document

FULL = {"protocol": "rest", "access": "full"}
AWS = {"AccessKeyId": "ASIAEXAMPLE", "SecretAccessKey": "aws/secret+key", "SessionToken": SECRET}


def post(proxy, kind, body, *headers, target="/", method="POST"):
    body = body.encode()
    headers = f"Content-Type: {kind}", f"Content-Length: {len(body)}", *headers
    return proxy.call(f"{method} {target}", *headers, body=body)


async def echo(request):
    return response(request.body + request.headers.get(b"x-amz-security-token", b""))


async def test_a_body_gets_a_secret_only_if_the_policy_and_the_provider_both_say_so(proxy):
    await proxy.start(**FULL, request_body_credential_rewrite=True)
    proxy.answer, as_json = echo, json.dumps({"key": PLACEHOLDER})
    assert "may not stand in the body" in (await post(proxy, "application/json", as_json)).refusal
    write_durably(proxy.folder / "secret", (secret := f'{SECRET}"&').encode())
    proxy.provide(placeholder_in={"body": True})
    proxy.context.credentials._secrets.clear()
    answers = [
        await post(proxy, "application/vnd.api+json", as_json),
        await post(proxy, "application/x-www-form-urlencoded", f"key={quote(PLACEHOLDER)}&a=b"),
        await post(proxy, "text/plain", PLACEHOLDER),
        await post(proxy, "application/octet-stream", PLACEHOLDER),
        await post(proxy, "text/plain", PLACEHOLDER + " " * 300_000),
    ]
    in_json, in_form, in_text, binary, large = (request.body.decode() for request in proxy.seen)
    assert (json.loads(in_json)["key"], parse_qs(in_form)["key"][0], in_text) == (secret,) * 3
    assert (binary, large.strip()) == (PLACEHOLDER,) * 2
    assert not any(b"4fT9" in answer.body for answer in answers)


async def test_a_body_keeps_its_placeholder_on_an_endpoint_that_does_not_rewrite(proxy):
    await proxy.start(**FULL)
    proxy.provide(placeholder_in={"body": True})
    await post(proxy, "text/plain", PLACEHOLDER)
    assert proxy.seen[0].body == PLACEHOLDER.encode()


async def signing(proxy, service, mode="sigv4"):
    options = {"signing_service": service, "signing_region": "eu-west-1"}
    await proxy.start(**FULL, credential_signing=mode, allow_encoded_slash=True, **options)
    write_durably(proxy.folder / "aws.json", json.dumps(AWS | {"Version": 1}).encode())
    proxy.provide(aws="aws.json", key=None, file=None)
    proxy.answer = echo


def signed_by_botocore(signer, service, target, sent):
    """Return the Authorization header for a POST of `hello`, over the headers that `sent` names."""
    named = sent["authorization"].split("SignedHeaders=")[1].partition(",")[0].split(";")
    assert {"host", *(name for name in sent if name.startswith("x-amz-"))} <= set(named)
    url = f"http://{sent['host']}{target}"
    request = AWSRequest("POST", url, {name: sent[name] for name in named}, b"hello")
    request.context["timestamp"] = sent["x-amz-date"]
    theirs = signer(Credentials(*AWS.values()), service, "eu-west-1")
    text = theirs.string_to_sign(request, theirs.canonical_request(request))
    names = theirs.signed_headers(theirs.headers_to_sign(request))
    scope, signature = theirs.scope(request), theirs.signature(text, request)
    return f"AWS4-HMAC-SHA256 Credential={scope}, SignedHeaders={names}, Signature={signature}"


@pytest.mark.parametrize(
    ("service", "signer", "target"),
    [
        ("s3", S3SigV4Auth, "/bucket/a%20b//c%2Bd?uploads&partNumber=1&a=%2F"),
        ("bedrock", SigV4Auth, "/model/arn%3Aaws%3Aprofile%2Fv1%3A0/invoke"),
    ],
)
async def test_a_request_is_signed_as_botocore_would_sign_it(proxy, service, signer, target):
    await signing(proxy, service)
    stale = "Authorization: AWS4-HMAC-SHA256 made-up", "X-Amz-Date: 1", "X-Amz-Meta-A:  b   c"
    answer = await post(proxy, "text/plain", "hello", *stale, target=target)
    assert answer.body == b"hello" + MASKED
    [seen] = proxy.seen
    sent = {name.decode(): value.decode() for name, value in seen.headers.items()}
    assert sent["authorization"] == signed_by_botocore(signer, service, target, sent)
    assert sent["x-amz-content-sha256"] == hashlib.sha256(b"hello").hexdigest()


async def test_what_cannot_be_signed_is_refused_and_the_keys_have_no_placeholder(proxy):
    await signing(proxy, "s3", "sigv4:no_body")
    await post(proxy, "text/plain", "hello")
    assert proxy.seen.pop().headers[b"x-amz-content-sha256"] == b"UNSIGNED-PAYLOAD"
    chunks = "X-Amz-Content-SHA256: STREAMING-AWS4-HMAC-SHA256-PAYLOAD"
    assert "its own signature" in (await post(proxy, "text/plain", "a", chunks)).refusal
    for key in ("AWS_SECRET_ACCESS_KEY", "AWS", "TOKEN"):
        asking = BEARER.replace("TOKEN", key)
        assert "has no provider" in (await proxy.call("GET /", asking)).refusal
    assert proxy.seen == []


@pytest.mark.parametrize(
    ("host", "region"),
    [
        ("bedrock-runtime.us-east-1.amazonaws.com", "us-east-1"),
        ("us-west-1.s3.dualstack.eu-central-1.amazonaws.com", "eu-central-1"),
        ("s3-fips.us-gov-west-1.amazonaws.com", "us-gov-west-1"),
        ("s3-us-west-2.amazonaws.com", "us-west-2"),
        ("ec2.cn-north-1.amazonaws.com.cn", "cn-north-1"),
        ("eu-west-1.s3.amazonaws.com", "us-east-1"),
        ("minio.example.com", None),
    ],
)
def test_a_region_is_read_from_the_host(host, region):
    assert region_of(host) == region


@pytest.mark.parametrize(("named", "status"), [("one", 200), ("another", 500)])
async def test_an_endpoint_may_name_the_one_provider_that_serves_it(proxy, named, status):
    await proxy.start(**FULL, credential_binding={"provider": named})
    assert (await proxy.call("GET /", BEARER)).head.status_code == status


@pytest.mark.parametrize(("network", "status"), [("127.0.0.0/30", 200), ("10.0.0.0/8", 403)])
async def test_an_endpoint_with_no_host_covers_the_names_inside_its_addresses(
    proxy, network, status
):
    await proxy.start(host=None, allowed_ips=[network], protocol="rest", access="read-only")
    assert (await proxy.call("GET /")).head.status_code == status
    assert (await proxy.call("PUT /")).head.status_code == 403
    if status == 200:
        _, writer = await proxy.tunnel(proxy.tls_port)
        await writer.start_tls(
            ssl.create_default_context(cafile=proxy.bundle), server_hostname=NAME
        )


async def test_a_connection_is_not_used_for_a_request_that_was_judged_for_another_address(proxy):
    """Only 127.0.0.1 listens, so a request that is dialled for the other address fails."""
    rest = {"port": proxy.port, "protocol": "rest"}
    reading = rest | {"allowed_ips": ["127.0.0.1"], "access": "read-only"}
    await proxy.start(document(reading, rest | {"allowed_ips": ["127.0.0.2"], "access": "full"}))
    assert (await proxy.call("GET /")).head.status_code == 200
    proxy.context.dialer._settings.aliases[NAME] = "127.0.0.2"
    proxy.context._routes.clear()
    assert "cannot connect" in (await proxy.call("DELETE /")).refusal


async def test_a_name_that_was_looked_up_in_vain_is_recorded(proxy):
    async def nothing(host):
        return []

    await proxy.start(host=None, allowed_ips=["10.0.0.0/8"])
    proxy.context.dialer._resolve = nothing
    reader, writer = await proxy.connect()
    writer.write(b"CONNECT data.test:%d HTTP/1.1\r\n\r\n" % proxy.port)
    assert b" 502 " in await reader.readline()
    assert proxy.decisions[0]["dst_endpoint"]["domain"] == "data.test"
