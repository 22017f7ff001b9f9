"""Replace the agent's placeholders with secrets, only where each provider allows them."""

import base64
import binascii
import json
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal
from urllib.parse import quote

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.http.messages import Headers
from coordinator.proxy.masking.masker import SentSecrets
from coordinator.proxy.wire.messages import SecretResponse

FetchSecret = Callable[[str], Awaitable[SecretResponse]]

MAX_PER_VALUE = 8
MAX_PER_BODY = 64
MAX_BODY_BYTES = 256 * 1024
PREFIX = "openshell:resolve:"
_KEY = r"(?:v[0-9]{1,20}_)?([A-Za-z_][A-Za-z0-9_]{0,127})"
_ALONE = re.compile(rf"{PREFIX}env:{_KEY}")
_IN_A_HEADER = re.compile(rf"((?:[A-Za-z][\w-]*+ ++)?){_ALONE.pattern}")
_IN_A_TARGET = re.compile("(?::|%3[Aa])".join(["openshell", "resolve", "env", _KEY]))
_BASIC = re.compile(r"(basic +)(\S+)", re.IGNORECASE)
_PREFIX_BYTES = PREFIX.encode()

BodyKind = Literal["json", "form", "text"]
_IN_BODIES: dict[BodyKind, tuple[re.Pattern[str], Callable[[str], str]]] = {
    "json": (_ALONE, lambda secret: json.dumps(secret)[1:-1]),
    "form": (_IN_A_TARGET, lambda secret: quote(secret, safe="")),
    "text": (_ALONE, str),
}


def body_kind(content_type: bytes) -> BodyKind | None:
    """Return how a secret is escaped in such a body, or None if it is not rewritten."""
    kind = content_type.partition(b";")[0].strip().lower()
    if kind == b"application/json" or kind.endswith(b"+json"):
        return "json"
    if kind == b"application/x-www-form-urlencoded":
        return "form"
    return "text" if kind.startswith(b"text/") else None


class Placeholders:
    """Fill in one request, and record each secret so that responses can be masked."""

    def __init__(self, fetch: FetchSecret, sent: SentSecrets, host: str) -> None:
        self._fetch, self._sent, self._host = fetch, sent, host

    async def in_target(self, target: str) -> str:
        if "openshell" not in target:
            return target
        path, mark, query = target.partition("?")
        in_path = await self._secrets(_IN_A_TARGET, path, "the path", lambda r: r.in_path)
        in_query = await self._secrets(_IN_A_TARGET, query, "the query", lambda r: r.in_query)
        secrets = in_path | in_query
        for key, secret in secrets.items():
            self._sent.add(self._host, key, secret)
        return _IN_A_TARGET.sub(lambda m: quote(secrets[m[1]], safe=""), path + mark + query)

    async def in_headers(self, headers: Headers) -> Headers:
        """Change the list, and return it."""
        for place, (name, value) in enumerate(headers):
            if _PREFIX_BYTES in value or value[:5].lower() == b"basic":
                headers[place] = name, await self.in_header(name, value)
        return headers

    async def in_body(self, body: str, kind: BodyKind) -> str:
        pattern, escape = _IN_BODIES[kind]
        secrets = await self._secrets(pattern, body, "the body", lambda r: r.in_body, MAX_PER_BODY)
        for key, secret in secrets.items():
            self._sent.add(self._host, key, secret)
        return pattern.sub(lambda match: escape(secrets[match[1]]), body) if secrets else body

    async def in_header(self, name: bytes, value: bytes) -> bytes:
        header, text = name.decode(), value.decode("latin-1")

        def allows(answer: SecretResponse) -> bool:
            return header in answer.headers or header.lower() in map(str.lower, answer.headers)

        if match := _IN_A_HEADER.fullmatch(text):
            secret = await self._secret(key := match[2], f"the {header} header", allows)
            self._sent.add(self._host, key, secret)
            return value[: match.end(1)] + secret.encode()
        scheme, pair = _basic(text)
        if PREFIX not in (pair or text):
            return value
        secrets = await self._secrets(_ALONE, pair or text, f"the {header} header", allows)
        if not pair:
            why = "a placeholder must be a header's whole value, follow a scheme, or be in Basic"
            raise ProxyError("credential_endpoint_mismatch", why)
        filled, spans = _fill(pair, secrets)
        encoded = base64.b64encode(filled)
        for key, start, end in spans:
            its_part = encoded[start * 4 // 3 : -(-end * 4 // 3)]  # what holds a bit of the secret
            self._sent.add(self._host, key, secrets[key], its_part)
        return scheme.encode() + encoded

    async def _secret(self, key: str, place: str, allows: Callable[[SecretResponse], bool]) -> str:
        if not allows(answer := await self._fetch(key)):
            why = f"{key} may not stand in {place}; its provider's placeholder_in must allow it"
            raise ProxyError("credential_endpoint_mismatch", why)
        return answer.secret

    async def _secrets(
        self,
        pattern: re.Pattern[str],
        text: str,
        place: str,
        allows: Callable[[SecretResponse], bool],
        most: int = MAX_PER_VALUE,
    ) -> dict[str, str]:
        if len(keys := pattern.findall(text)) > most:
            why = f"over {most} placeholders in {place}"
            raise ProxyError("credential_unavailable", why)
        return {key: await self._secret(key, place, allows) for key in keys}


def _basic(value: str) -> tuple[str, str]:
    """Return the scheme and the decoded credentials of a Basic value, or two empty strings."""
    if match := _BASIC.fullmatch(value):
        with suppress(binascii.Error):
            pair = base64.b64decode(match[2].encode("latin-1"), validate=True)
            return match[1], pair.decode("latin-1")
    return "", ""


def _fill(text: str, secrets: dict[str, str]) -> tuple[bytes, list[tuple[str, int, int]]]:
    """Replace in one pass, so that a secret that looks like a placeholder is left as it is."""
    first, *rest = _ALONE.split(text)
    filled, spans = first.encode("latin-1"), []
    for key, following in zip(rest[::2], rest[1::2], strict=True):
        secret = secrets[key].encode()
        spans.append((key, len(filled), len(filled) + len(secret)))
        filled += secret + following.encode("latin-1")
    return filled, spans
