"""Remember the secrets that a session has sent, and overwrite them in a stream of bytes."""

from dataclasses import dataclass, field

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.masking.search import SecretPattern, patterns_for

MASK = b"*"
VALUES_KEPT_PER_KEY = 16
MAX_ENCODINGS = 16
MAX_HOSTS = 4096
MAX_RELEASED_BYTES = 4


@dataclass
class _SentValue:
    patterns: list[SecretPattern]
    encodings: set[bytes] = field(default_factory=set)


class SentSecrets:
    """One session's secrets, by the host that received them.

    The record is kept across revisions, because upstreams remember too. Other hosts' responses are
    not searched: an agent that controlled such a host could otherwise test guesses at a secret, by
    watching which bytes are held back.
    """

    def __init__(self) -> None:
        self._keys: dict[str, set[str]] = {}
        self._values: dict[str, dict[str, _SentValue]] = {}
        self._patterns: dict[str, list[SecretPattern]] = {}
        """For some hosts, what `patterns` last gave."""

    def add(self, host: str, key: str, secret: str, encoded: bytes | None = None) -> None:
        """Record a secret before it is sent. `encoded` is its part of a Basic header's base64."""
        # Forgetting one to make room would let the agent choose what is no longer masked.
        if host not in self._keys and len(self._keys) >= MAX_HOSTS:
            raise ProxyError("limit_reached", f"the session has sent secrets to {MAX_HOSTS} hosts")
        keys, values = self._keys.setdefault(host, set()), self._values.setdefault(key, {})
        if key not in keys or secret not in values:
            keys.add(key)
            self._patterns.clear()
        value = values.pop(secret) if secret in values else _SentValue(patterns_for(secret))
        values[secret] = value  # the most recently used is last
        if len(values) > VALUES_KEPT_PER_KEY:
            del values[next(iter(values))]
        if encoded is not None and encoded not in value.encodings:
            if len(value.encodings) >= MAX_ENCODINGS:
                why = f"{key} has been sent in {MAX_ENCODINGS} different Basic encodings"
                raise ProxyError("limit_reached", why)
            value.encodings.add(encoded)
            value.patterns.append(SecretPattern(encoded))
            self._patterns.clear()

    def sent_to(self, host: str) -> bool:
        return host in self._keys

    def patterns(self, host: str) -> list[SecretPattern]:
        if host not in self._keys:
            return []
        if (found := self._patterns.get(host)) is None:
            values = (value for key in self._keys[host] for value in self._values[key].values())
            found = self._patterns[host] = [each for value in values for each in value.patterns]
        return found


class Masker:
    """Overwrite one host's secrets in a stream. The length is kept, so framing stays valid."""

    def __init__(self, secrets: SentSecrets, host: str) -> None:
        self._secrets, self._host = secrets, host
        self._held = b""
        self._held_masked = 0
        """How many of the held bytes are the end of a match that began in earlier data."""
        self._released = 0
        """How many of them have been passed on all the same."""

    def feed(self, data: bytes, *, final: bool = False) -> bytes:
        """Return what may be passed on. Only a suffix that could begin a secret is held back."""
        data = self._held + data
        spans, ready = [(0, self._held_masked)] if self._held_masked else [], len(data)
        # Looked up each time, because another connection may send a secret while this one streams.
        for pattern in self._secrets.patterns(self._host):
            if pattern.word in data if final else pattern.may_be_in(data):
                found, unfinished = pattern.search(data)
                spans += found
                ready = ready if final else min(ready, unfinished)
        self._held = data[ready:]
        first, self._released = self._released, max(self._released - ready, 0)
        if not spans:
            return data[first:ready]
        self._held_masked = max([0, *(end - ready for start, end in spans if start < ready)])
        masked = bytearray(data)
        for start, end in spans:
            masked[start:end] = MASK * (end - start)
        return bytes(masked[first:ready])

    def release(self) -> bytes:
        """Pass on what is held back, if it is too short to matter. What follows is still masked."""
        if len(self._held) > MAX_RELEASED_BYTES or self._held_masked:
            return b""
        first, self._released = self._released, len(self._held)
        return self._held[first:]

    def mask(self, whole: bytes) -> bytes:
        """Mask a complete value, such as a header's, apart from the stream."""
        return Masker(self._secrets, self._host).feed(whole, final=True)
