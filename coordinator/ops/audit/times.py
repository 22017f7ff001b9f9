"""Parse the times that users type, and refuse any that could mean two moments."""

import re
from datetime import UTC, datetime, time, timedelta, tzinfo
from typing import NamedTuple

from coordinator.errors import InvalidInput
from coordinator.protocol.codec import printable

MAX_CHARS = 100
EXAMPLES = "2026-03-01T14:05:00Z, 2026-03-01 14:05, today 03:47, 10m ago, or a batch's number"
_UNITS_S = {
    "ms millisecond milliseconds": 0.001,
    "s sec secs second seconds": 1,
    "m min mins minute minutes": 60,
    "h hr hrs hour hours": 3600,
    "d day days": 86_400,
    "w week weeks": 7 * 86_400,
}
_AMOUNT = re.compile(r"(\d+(?:\.\d+)?|an?\b) ?([a-z]+)[ ,]*", re.IGNORECASE)
_DAY_AND_TIME = re.compile(
    r"(today|yesterday),? (?:at )?(\d{1,2})(:\d\d(?::\d\d(?:[.,]\d+)?)?)?"
    r" ?([ap]m)? ?(z|[+-][\d:]+)?"
)
_UNIX_MS = range(1_500_000_000_000, 2**41)
"""Numbers that are read as Unix milliseconds: 2017 to 2039. No batch has such a number, as the
second incarnation's batches start at 2**40 and would take centuries to get here."""
_AMBIGUOUS = {
    r"\d{1,2}[/.-]\d{1,2}([/.-]\d{2,4})?([ t].*)?": "day and month could be either way round",
    r"\d{1,2}(:\d\d){1,2}.*|\d{1,2} ?[ap]m": "it has no date; add one, or `today` or `yesterday`",
    r"\d{4}-.*\d ?(?![ap]m$)[a-z]{2,5}": "zone names are shared, so give an offset such as +05:30",
    r"(19|20)\d\d(0\d|1[0-2])([0-2]\d|3[01])": "it is a date or a batch; write dashes, or seq:N",
    r"[\d-]{8,10}[ t]\d\d(:?\d\d)?[.,]\d.*": "write the time with colons",
    r"1\d{9}": "it is a Unix time or a batch; write @N, or seq:N",
}


class LogPoint(NamedTuple):
    """A place in the log: a time, or a batch."""

    ms: int | None = None
    seq: int | None = None

    def __str__(self) -> str:
        return f"batch {self.seq}" if self.ms is None else format_time(self.ms)

    def compare(self, seq: int, wall_ms: int) -> int:
        """Return a negative number if this point is before that batch, or positive if after."""
        return (self.seq or 0) - seq if self.ms is None else self.ms - wall_ms


def format_time(ms: int) -> str:
    moment = datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=min(ms, 253_402_300_799_999))
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def parse(typed: str, now_ms: int, whole_day: bool = False, zone: tzinfo | None = None) -> LogPoint:
    """Parse a time or a batch number. A time without a zone is in `zone`, or this machine's.

    A date alone means the start of that day, or its end if `whole_day`.
    """
    # Text that was copied from our own output may include quotes or punctuation.
    text = " ".join(typed[: MAX_CHARS + 1].split()).lstrip("\"'").rstrip("\"',.:")
    try:
        point = _parse(text, now_ms, whole_day, zone) if len(typed) <= MAX_CHARS else None
    except InvalidInput as error:
        raise InvalidInput(f"{printable(text)!r} is ambiguous: {error}") from None
    except (ValueError, OverflowError, OSError):
        point = None
    if point is None or (point.ms or 0) < 0:
        raise InvalidInput(f"{printable(text)!r} is not a time since 1970; write {EXAMPLES}")
    return point


def _parse(text: str, now_ms: int, whole_day: bool, zone: tzinfo | None) -> LogPoint | None:
    word = re.sub(r" ?(utc|gmt)$", "z", text.lower())
    if word == "now":
        return LogPoint(now_ms)
    if word in ("today", "yesterday"):
        day = datetime.fromtimestamp(now_ms / 1000, zone).date() - timedelta(
            days=word == "yesterday"
        )
        if whole_day and word == "today":
            return LogPoint(now_ms)
        word = day.isoformat()
    if found := _DAY_AND_TIME.fullmatch(word):
        word = _dated(found, now_ms, zone)
    if word.endswith(" ago"):
        seconds = _duration_s(text[: -len("ago")])
        return None if seconds is None else LogPoint(now_ms - round(seconds * 1000))
    if _duration_s(text) is not None:
        raise InvalidInput("it is a length of time; add `ago`")
    for pattern, why in _AMBIGUOUS.items():
        if re.fullmatch(pattern, word):
            raise InvalidInput(why)
    if (found := re.fullmatch(r"@?([0-9]{13})", word)) and int(found[1]) in _UNIX_MS:
        return LogPoint(int(found[1]))
    if found := re.fullmatch(r"(?:seq:|batch )?([0-9]{1,16})", word):
        return LogPoint(seq=int(found[1]))
    if re.fullmatch(r"@[0-9]{1,11}(\.[0-9]+)?", word):
        return LogPoint(round(float(word[1:]) * 1000))
    iso = re.sub(r" (?=z$|[+-]\d)", "", word).upper()
    if date_only := re.fullmatch(r"\d{4}-\d\d-\d\d(Z|[+-].*)?", iso):
        iso = f"{iso[:10]}T{'23:59:59.999' if whole_day else '00:00'}{iso[10:]}"
    moment = datetime.fromisoformat(iso)
    moment = moment.replace(tzinfo=moment.tzinfo or zone)
    if not -12 * 3600 <= (moment.utcoffset() or timedelta()).total_seconds() <= 14 * 3600:
        return None
    point = LogPoint(round(moment.timestamp() * 1000)) if moment.tzinfo else _local(moment)
    today = date_only and whole_day and 0 < (point.ms or 0) - now_ms < 86_400_000
    return LogPoint(now_ms) if today else point


def _dated(found: re.Match[str], now_ms: int, default: tzinfo | None) -> str:
    """Rewrite `today 3:47` in ISO 8601. If it names a zone, the day is that zone's."""
    day, hour, rest, half, zone = found.groups("")
    if not (rest or half) or (half and not 1 <= int(hour) <= 12):
        raise ValueError("not a time of day")
    hours = int(hour) % 12 + 12 * (half == "pm") if half else int(hour)
    there = time.fromisoformat(f"00:00{zone.upper()}").tzinfo or default
    date = datetime.fromtimestamp(now_ms / 1000, there).date() - timedelta(days=day == "yesterday")
    return f"{date} {hours:02}{rest or ':00'}{zone}"


def _duration_s(text: str) -> float | None:
    if not text or _AMOUNT.sub("", text):
        return None
    seconds = 0.0
    for amount, unit in _AMOUNT.findall(text):
        if unit == "M" or re.fullmatch(r"mo|months?|y|yrs?|years?", unit.lower()):
            raise InvalidInput("months and years vary in length, so give days or a date")
        size = next((s for names, s in _UNITS_S.items() if unit.lower() in names.split()), None)
        if size is None:
            return None
        seconds += size * (1 if amount.isalpha() else float(amount))
    return seconds


def _local(moment: datetime) -> LogPoint:
    first, second = (moment.replace(fold=fold).timestamp() for fold in (0, 1))
    if first != second:
        how = "happened twice" if first < second else "never happened"
        raise InvalidInput(f"it {how} here, as the clocks changed; give an offset or Z")
    return LogPoint(round(first * 1000))
