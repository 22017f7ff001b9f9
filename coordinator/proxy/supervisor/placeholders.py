"""Putting secrets in the place of the agent's placeholders."""

import base64
import binascii
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from urllib.parse import quote

from coordinator.proxy.refusals import Refusal

Fetch = Callable[[str], Awaitable[str]]

MAX_PER_VALUE = 8
_MARK = "openshell:resolve:"
_KEY = r"(?:v[0-9]{1,20}_)?([A-Za-z_][A-Za-z0-9_]{0,127})"
_ALONE = re.compile(rf"{_MARK}env:{_KEY}")
_IN_A_HEADER = re.compile(rf"(?:[A-Za-z][\w-]* +)?{_ALONE.pattern}")
_IN_A_TARGET = re.compile("(?::|%3[Aa])".join(["openshell", "resolve", "env", _KEY]))
_BASIC = re.compile(r"(basic +)(\S+)", re.IGNORECASE)


async def in_target(target: str, fetch: Fetch) -> str:
    return await _replace(_IN_A_TARGET, target, fetch, lambda secret: quote(secret, safe=""))


async def in_header(value: bytes, fetch: Fetch) -> bytes:
    text = value.decode("latin-1")
    if basic := _BASIC.fullmatch(text):
        with suppress(binascii.Error):
            pair = base64.b64decode(basic[2].encode("latin-1"), validate=True).decode("latin-1")
            if _MARK in pair:
                filled = (await _replace(_ALONE, pair, fetch, _as_bytes)).encode("latin-1")
                return basic[1].encode() + base64.b64encode(filled)
    if _MARK not in text:
        return value
    if not _IN_A_HEADER.fullmatch(text):
        why = "a placeholder must be a header's whole value, follow a scheme, or be inside Basic"
        raise Refusal("credential_unavailable", why)
    return (await _replace(_ALONE, text, fetch, _as_bytes)).encode("latin-1")


def _as_bytes(secret: str) -> str:
    return secret.encode().decode("latin-1")


async def _replace(
    pattern: re.Pattern[str], text: str, fetch: Fetch, written: Callable[[str], str]
) -> str:
    """In one pass, so a secret that looks like a placeholder is left as it is."""
    if len(keys := pattern.findall(text)) > MAX_PER_VALUE:
        raise Refusal("credential_unavailable", f"over {MAX_PER_VALUE} placeholders in one value")
    secrets = {key: written(await fetch(key)) for key in keys}
    return pattern.sub(lambda match: secrets[match[1]], text) if keys else text
