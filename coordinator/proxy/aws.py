"""AWS credentials, and Signature Version 4."""

import hmac
import re
from datetime import datetime
from hashlib import sha256
from typing import Annotated
from urllib.parse import quote, unquote_to_bytes

from pydantic import BaseModel, ConfigDict, Field

from coordinator.proxy.http.messages import Head, Headers, without

ALGORITHM = "AWS4-HMAC-SHA256"

_REGION = re.compile(r"(?:^|[.-])([a-z]{2}(?:-gov|-iso[a-z]?)?-[a-z]+-[0-9]+)(?=\.)")
_GLOBAL_HOST = re.compile(r"(?:^|\.)(?:iam|sts|s3|route53|cloudfront)\.amazonaws\.com\Z")
_SIGNED = (b"host", b"content-type", b"content-md5")
_REPLACED = (b"authorization", b"x-amz-date", b"x-amz-security-token", b"x-amz-content-sha256")

Word = Annotated[str, Field(pattern=r"^[!-~]+$")]


class AwsCredentials(BaseModel):
    """As `aws configure export-credentials` prints them. Other fields are ignored."""

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    key_id: Word = Field(alias="AccessKeyId")
    secret_key: Word = Field(alias="SecretAccessKey", repr=False)
    session_token: Word | None = Field(None, alias="SessionToken", repr=False)


def region_of(host: str) -> str | None:
    """A bucket's name comes first, and may look like a region, so the last one counts."""
    regions: list[str] = _REGION.findall(host)
    return "us-east-1" if _GLOBAL_HOST.search(host) else regions[-1] if regions else None


def signed_headers(
    credentials: AwsCredentials,
    scope: tuple[str, str],
    request: tuple[str, str, Headers],
    payload_hash: str,
    now: datetime,
) -> Headers:
    """Return a request's headers with a new signature.

    `scope` is the region and the service. `request` is the method, the target and the headers.
    """
    (region, service), (method, target, headers) = scope, request
    stamp = now.strftime("%Y%m%dT%H%M%SZ")
    headers = without(headers, *_REPLACED)
    headers += (b"X-Amz-Date", stamp.encode()), (b"X-Amz-Content-SHA256", payload_hash.encode())
    if credentials.session_token:
        headers.append((b"X-Amz-Security-Token", credentials.session_token.encode()))
    values: dict[bytes, list[bytes]] = {
        name: [] for name in sorted(Head(headers).named) if name in _SIGNED or name[:6] == b"x-amz-"
    }
    for name, value in headers:
        values.get(name.lower(), []).append(b" ".join(value.split()))
    listed = b"".join(b"%b:%b\n" % (name, b",".join(each)) for name, each in values.items())
    names, (path, _, query) = b";".join(values).decode(), target.partition("?")
    lines = method, _canonical_path(path, service), _canonical_query(query)
    canonical = "\n".join([*lines, listed.decode("latin-1"), names, payload_hash]).encode("latin-1")
    steps = stamp[:8], region, service, "aws4_request"
    key = f"AWS4{credentials.secret_key}".encode()
    for step in steps:
        key = hmac.digest(key, step.encode(), "sha256")
    text = "\n".join([ALGORITHM, stamp, "/".join(steps), sha256(canonical).hexdigest()])
    authorization = (
        f"{ALGORITHM} Credential={credentials.key_id}/{'/'.join(steps)}, SignedHeaders={names}, "
        f"Signature={hmac.digest(key, text.encode(), 'sha256').hex()}"
    )
    return [*headers, (b"Authorization", authorization.encode())]


def _canonical_path(path: str, service: str) -> str:
    """S3 takes a path as it is. Other services merge its slashes, and escape it a second time."""
    if service.startswith("s3"):
        return quote(unquote_to_bytes(path))
    return quote(re.sub("//+", "/", path))


def _canonical_query(query: str) -> str:
    def escaped(text: str) -> str:
        return quote(unquote_to_bytes(text.replace("+", " ")), safe="")

    pairs = (pair.partition("=") for pair in query.split("&") if pair)
    return "&".join(map("=".join, sorted((escaped(k), escaped(v)) for k, _, v in pairs)))
