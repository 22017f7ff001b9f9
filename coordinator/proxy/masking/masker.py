"""Remember the secrets that a session has sent, and overwrite them in a stream of bytes."""

from dataclasses import dataclass, field

from coordinator.proxy.masking.forms import Form, forms_of
from coordinator.proxy.refusals import Refusal

MASK = b"*"
VALUES_KEPT_PER_KEY = 16
MAX_ENCODINGS = 16
MAX_HOSTS = 4096


@dataclass
class _Value:
    forms: list[Form]
    encodings: set[bytes] = field(default_factory=set)


class SentSecrets:
    """One session's secrets by the host that got them. It outlives revisions, as upstreams do.

    Other hosts' responses are not searched. An agent that controlled one could otherwise test
    guesses at a secret, by watching which bytes are held back.
    """

    def __init__(self) -> None:
        self._keys: dict[str, set[str]] = {}
        self._values: dict[str, dict[str, _Value]] = {}

    def add(self, host: str, key: str, secret: str, encoded: bytes | None = None) -> None:
        """Record a secret before it is sent. `encoded` is its part of a Basic header's base64."""
        # Forgetting one to make room would let the agent choose what is no longer masked.
        if host not in self._keys and len(self._keys) >= MAX_HOSTS:
            raise Refusal("limit_reached", f"the session has sent secrets to {MAX_HOSTS} hosts")
        self._keys.setdefault(host, set()).add(key)
        values = self._values.setdefault(key, {})
        value = values.pop(secret) if secret in values else _Value(forms_of(secret))
        values[secret] = value  # the most recently used is last
        if len(values) > VALUES_KEPT_PER_KEY:
            del values[next(iter(values))]
        if encoded is not None and encoded not in value.encodings:
            if len(value.encodings) >= MAX_ENCODINGS:
                why = f"{key} has been sent in {MAX_ENCODINGS} different Basic encodings"
                raise Refusal("limit_reached", why)
            value.encodings.add(encoded)
            value.forms.append(Form(encoded))

    def sent_to(self, host: str) -> bool:
        return host in self._keys

    def forms(self, host: str) -> list[Form]:
        values = (value for key in self._keys.get(host, ()) for value in self._values[key].values())
        return [form for value in values for form in value.forms]


class Masker:
    """Overwrite one host's secrets in a stream. The length is kept, so framing stays valid."""

    def __init__(self, secrets: SentSecrets, host: str) -> None:
        self._secrets, self._host = secrets, host
        self._held = b""
        self._held_masked = 0
        """How many of the held bytes end a match that began before them."""

    def feed(self, data: bytes, *, final: bool = False) -> bytes:
        """Return what may be passed on. Only a suffix that could begin a secret is held back."""
        data = self._held + data
        spans, ready = [(0, self._held_masked)] if self._held_masked else [], len(data)
        # Looked up each time, because another connection may send a secret while this one streams.
        for form in self._secrets.forms(self._host):
            found, unfinished = form.search(data)
            spans += found
            ready = ready if final else min(ready, unfinished)
        self._held = data[ready:]
        self._held_masked = max([0, *(end - ready for start, end in spans if start < ready)])
        if not spans:
            return data[:ready]
        masked = bytearray(data)
        for start, end in spans:
            masked[start:end] = MASK * (end - start)
        return bytes(masked[:ready])

    def mask(self, whole: bytes) -> bytes:
        """Mask a complete value, such as a header's, apart from the stream."""
        return Masker(self._secrets, self._host).feed(whole, final=True)
