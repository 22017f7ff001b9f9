"""Replace the agent's placeholders with secrets, only where each provider allows them."""

import base64
import binascii
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from urllib.parse import quote

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.masking.masker import SentSecrets
from coordinator.proxy.wire.messages import SecretResponse

FetchSecret = Callable[[str], Awaitable[SecretResponse]]

MAX_PER_VALUE = 8
PREFIX = "openshell:resolve:"
_KEY = r"(?:v[0-9]{1,20}_)?([A-Za-z_][A-Za-z0-9_]{0,127})"
_ALONE = re.compile(rf"{PREFIX}env:{_KEY}")
_IN_A_HEADER = re.compile(rf"(?:[A-Za-z][\w-]* +)?{_ALONE.pattern}")
_IN_A_TARGET = re.compile("(?::|%3[Aa])".join(["openshell", "resolve", "env", _KEY]))
_BASIC = re.compile(r"(basic +)(\S+)", re.IGNORECASE)


class Placeholders:
    """Fill in one request, and record each secret so that responses can be masked."""

    def __init__(self, fetch: FetchSecret, sent: SentSecrets, host: str) -> None:
        self._fetch, self._sent, self._host = fetch, sent, host

    async def in_target(self, target: str) -> str:
        path, mark, query = target.partition("?")
        in_path = await self._secrets(_IN_A_TARGET, path, "the path", lambda r: r.in_path)
        in_query = await self._secrets(_IN_A_TARGET, query, "the query", lambda r: r.in_query)
        secrets = in_path | in_query
        for key, secret in secrets.items():
            self._sent.add(self._host, key, secret)
        return _IN_A_TARGET.sub(lambda m: quote(secrets[m[1]], safe=""), path + mark + query)

    async def in_header(self, name: bytes, value: bytes) -> bytes:
        header, text = name.decode(), value.decode("latin-1")
        scheme, pair = _basic(text)
        if PREFIX not in (pair or text):
            return value

        def allows(answer: SecretResponse) -> bool:
            return header.lower() in map(str.lower, answer.headers)

        secrets = await self._secrets(_ALONE, pair or text, f"the {header} header", allows)
        if not (pair or _IN_A_HEADER.fullmatch(text)):
            why = "a placeholder must be a header's whole value, follow a scheme, or be in Basic"
            raise ProxyError("credential_endpoint_mismatch", why)
        filled, spans = _fill(pair or text, secrets)
        encoded = base64.b64encode(filled)
        for key, start, end in spans:
            # Every base64 character that holds a bit of the secret.
            its_part = encoded[start * 4 // 3 : -(-end * 4 // 3)] if pair else None
            self._sent.add(self._host, key, secrets[key], its_part)
        return scheme.encode() + encoded if pair else filled

    async def _secrets(
        self,
        pattern: re.Pattern[str],
        text: str,
        place: str,
        allows: Callable[[SecretResponse], bool],
    ) -> dict[str, str]:
        if len(keys := pattern.findall(text)) > MAX_PER_VALUE:
            why = f"over {MAX_PER_VALUE} placeholders in {place}"
            raise ProxyError("credential_unavailable", why)
        secrets = {}
        for key in keys:
            if not allows(answer := await self._fetch(key)):
                why = f"{key} may not stand in {place}; its provider's placeholder_in must allow it"
                raise ProxyError("credential_endpoint_mismatch", why)
            secrets[key] = answer.secret
        return secrets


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
