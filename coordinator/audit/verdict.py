"""Whether a log is whole."""

from collections.abc import Collection
from typing import Any

from coordinator.audit.reading import Note, Reading
from coordinator.crypto.frames import Frame
from coordinator.errors import Damaged
from coordinator.model.codec import decode


def verdict(reading: Reading, damage: Damaged | None, tolerated: Collection[str]) -> dict[str, Any]:
    """`damage` is what stopped the reading, if anything did."""
    problems = [Note(damage.offset, f"{damage.what}: {damage.why}")] if damage else []
    if "foreign" not in tolerated:
        problems += [Note(at, f"it was altered or inserted: {why}") for at, why in reading.foreign]
    if "recovery" not in tolerated:
        problems += [Note(at, f"records may be lost, as {why}") for at, why in reading.recoveries]
    if "gap" not in tolerated:
        problems = [*reading.gaps, *problems]
    if reading.head is not None and not reading.head_found and damage is None:
        known = decode(Frame, reading.head).key in reading.signers
        why = "its tail was cut" if known else "its tail was cut or a stranger signed that head"
        problems.append(Note(reading.offset, f"the log lacks the signed head, so {why}"))
    first = min(problems, key=lambda note: note.offset, default=None)
    tip, counts = reading.chain.tip, reading.counts
    return {
        "ok": first is None,
        "events": counts["events"],
        "first_bad_offset": first and first.offset,
        "problem": first and first.why,
        "records": counts["records"],
        "batches": counts["batches"],
        "seq": tip and tip.seq,
        "hash": tip and tip.hash.hex(),
        "head_checked": reading.head_found,
        "skipped": counts["skipped"] + counts["foreign"],
        "skipped_records": [note._asdict() for note in sorted(reading.skipped + reading.foreign)],
        "records_past_a_break": counts["past_a_break"],
        "recoveries": [note._asdict() for note in reading.recoveries],
    }
