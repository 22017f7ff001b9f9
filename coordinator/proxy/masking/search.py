"""Find a secret in bytes, as it was sent or with its punctuation escaped.

URLs, JSON and HTML each escape punctuation and leave letters and digits alone. So a pattern matches
its letters and digits exactly, and each other byte either as itself or as any one escape.
"""

import base64
import re
from collections.abc import Iterator

MAX_ESCAPE_BYTES = 16
MIN_BASE64_BYTES = 12
"""The base64 of anything shorter would also match by chance."""

_TOKEN = re.compile(rb"[A-Za-z0-9]+|.", re.DOTALL)
_ESCAPE_STARTS = (b"%", b"\\", b"&", b"+")
_HEX = rb"[0-9A-Fa-f]"
# Several can match at one place, as `%25` and `%252F` do, so each is tried on its own.
_ESCAPES = (
    re.compile(rb"%%%b{2}|\\{1,4}(?:u%b{4}|x%b{2})|&#?[A-Za-z0-9]{2,8};|\+" % ((_HEX,) * 3)),
    re.compile(rb"%%25%b{2}|&amp;#?[A-Za-z0-9]{2,8};" % _HEX),  # escaped again
    *(re.compile(rb"\\{%d}[!-/:-@\[-`{-~t]" % count) for count in (1, 2, 3)),
)
_UNFINISHED_ESCAPE = re.compile(
    rb"%%(?:25)?%b?|\\{1,4}(?:u%b{0,3}|x%b?)?|&(?:amp;)?#?[A-Za-z0-9]{0,8}" % ((_HEX,) * 3)
)


class SecretPattern:
    """One encoding of a secret, to search for."""

    __slots__ = ("_before_word", "_opening", "_starts", "_tokens", "max_bytes", "word")

    def __init__(self, text: bytes) -> None:
        tokens: list[bytes] = _TOKEN.findall(text)
        self._tokens, self.max_bytes = tokens, _max_bytes(tokens)
        self._starts = (tokens[0],) if tokens[0].isalnum() else (tokens[0], *_ESCAPE_STARTS)
        # Every match holds the longest word unchanged, and `bytes.find` looks for that quickly.
        self.word = max((token for token in tokens if token.isalnum()), key=len, default=b"")
        before = tokens[: tokens.index(self.word)] if self.word else []
        self._before_word = sum(map(len, before)), _max_bytes(before)
        self._opening = tokens[0][:2] if tokens[0].isalnum() else b""

    def may_be_in(self, data: bytes) -> bool:
        """Say quickly whether `search` could find a match, or the start of one."""
        opening = self._opening
        return (
            self.word in data
            or data.find(opening, -self.max_bytes) >= 0
            or data.endswith(opening[:1])
        )

    def search(self, data: bytes) -> tuple[list[tuple[int, int]], int]:
        """Return the matches, and the start of the longest suffix that more data could complete."""
        spans, unfinished = [], len(data)
        for start in set(self._candidates(data)):
            end, cut_short = self._match_at(data, start)
            if end is not None:
                spans.append((start, end))
            if cut_short:
                unfinished = min(unfinished, start)
        return spans, unfinished

    def _candidates(self, data: bytes) -> Iterator[int]:
        size, (least, most), first = len(data), self._before_word, self._tokens[0]
        windows = [(size - self.max_bytes if self.word else 0, size)]
        if self.word:
            windows += [(at - most, at - least) for at in _occurrences(data, self.word, 0, size)]
        for earliest, latest in windows:
            for text in self._starts:
                yield from _occurrences(data, text, earliest, latest)
        yield from _occurrences(data, first[:1], size - len(first) + 1, size)

    def _match_at(self, data: bytes, start: int) -> tuple[int | None, bool]:
        """Return where a match from `start` ends, and whether the data ends inside one."""
        positions, cut_short = {start}, False
        for token in self._tokens:
            following = set()
            for at in positions:
                if data.startswith(token, at):
                    following.add(at + len(token))
                elif len(data) - at < len(token) and token.startswith(data[at:]):
                    cut_short = True
                if data.startswith(_ESCAPE_STARTS, at) and not token.isalnum():
                    following.update(m.end() for each in _ESCAPES if (m := each.match(data, at)))
                    cut_short = cut_short or _UNFINISHED_ESCAPE.fullmatch(data, at) is not None
            if not (positions := following):
                return None, cut_short
        return max(positions), cut_short


def _max_bytes(tokens: list[bytes]) -> int:
    return sum(len(token) if token.isalnum() else MAX_ESCAPE_BYTES for token in tokens)


def _occurrences(data: bytes, text: bytes, earliest: int, latest: int) -> Iterator[int]:
    at = max(0, earliest) - 1
    while latest >= 0 and (at := data.find(text, at + 1, latest + len(text))) >= 0:
        yield at


def patterns_for(secret: str) -> list[SecretPattern]:
    """Return a pattern for each encoding in which an upstream is likely to repeat a secret."""
    sent = secret.encode()
    texts = {
        sent,
        sent.decode("latin-1").encode(),  # as a server that reads headers as Latin-1 writes it
        # JSON writes one escape for each UTF-16 unit, and any escape matches a `?`.
        re.sub(r"[^\0-\x7f]", lambda m: "?" * (1 + (m[0] > "\uffff")), secret).encode(),
    }
    if len(sent) >= MIN_BASE64_BYTES:
        for offset in range(3):  # the characters that depend on no byte outside the secret
            encoded = base64.b64encode(bytes(offset) + sent)
            texts.add(encoded[-(-offset * 4 // 3) : (offset + len(sent)) * 4 // 3])
    return [SecretPattern(text) for text in sorted(texts)]
