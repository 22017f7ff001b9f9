"""Decide whether a log is complete and unaltered, for `audit verify`."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

from coordinator.errors import Damaged
from coordinator.ops.audit.scan import Anomaly, LogScan
from coordinator.ops.signed_heads import HeadsFound
from coordinator.protocol.keys import PublicKey

HEAD_FILE = "--head"


class HeadCheck(NamedTuple):
    source: str
    status: Literal["matched", "missing", "none", "unchecked"]
    detail: str
    seq: int | None = None


def check_heads(
    scan: LogScan, source_heads: HeadsFound, cell_keys: Collection[PublicKey]
) -> HeadCheck:
    """Compare a source's heads with a log that has been read to its end.

    Anyone may write to Redis or send a heartbeat, so a head from there counts only if a current
    cell key signed it. `cell_keys` adds those that a cut tail may have declared.
    """
    state, source = scan.state, source_heads.source
    heads = [each.head for each in source_heads.heads]
    if source != HEAD_FILE:
        unrevoked = {key.raw for key in cell_keys if key.id not in state.revoked_keys}
        current = scan.chain.writers | unrevoked
        heads = [
            each.head
            for each in source_heads.heads
            # What an earlier incarnation lost is reported with the recovery that ended it.
            if each.signer in current and each.head.incarnation >= state.incarnation
        ]
    elif any(each.signer not in scan.signers for each in source_heads.heads):
        why = "no key in the log signed it, so the tail was cut or the head is from another cell"
        return HeadCheck(source, "missing", why, heads[0].seq)
    if lacking := [head.seq for head in heads if not scan.holds(head)]:
        why = f"the log lacks signed batch {max(lacking)}, so its tail was cut"
        return HeadCheck(source, "missing", why, max(lacking))
    if source_heads.failure is not None:
        return HeadCheck(source, "unchecked", source_heads.failure)
    if not heads:
        return HeadCheck(source, "none", "it holds no head that a current cell key signed")
    newest = max(head.seq for head in heads)
    return HeadCheck(source, "matched", f"the log holds signed batch {newest}", newest)


def summarize(
    scan: LogScan, damage: Damaged | None, tolerated: Collection[str], heads: Sequence[HeadCheck]
) -> dict[str, Any]:
    """Return the JSON document of `audit verify`. `damage` is what stopped the scan, if any."""
    problems = [Anomaly(damage.offset, f"{damage.what}: {damage.why}")] if damage else []
    if "foreign" not in tolerated:
        problems += [Anomaly(at, f"it was altered or inserted: {why}") for at, why in scan.foreign]
    if "recovery" not in tolerated:
        problems += [Anomaly(at, f"records may be lost, as {why}") for at, why in scan.recoveries]
    if "gap" not in tolerated:
        problems = [*scan.gaps, *problems]
    for check in heads:
        if check.status == "missing":
            problems.append(Anomaly(scan.offset, f"{check.detail} (head from {check.source})"))
    first = min(problems, key=lambda note: note.offset, default=None)
    tip, counts = scan.chain.tip, scan.counts
    return {
        "ok": first is None,
        "events": counts["events"],
        "first_bad_offset": first and first.offset,
        "problem": first and first.why,
        "records": counts["records"],
        "batches": counts["batches"],
        "seq": tip and tip.seq,
        "hash": tip and tip.hash.hex(),
        "head_checked": any(check.status == "matched" for check in heads),
        "heads": [check._asdict() for check in heads],
        "skipped": counts["skipped"] + counts["foreign"],
        "skipped_records": [note._asdict() for note in sorted(scan.skipped + scan.foreign)],
        "records_past_a_break": counts["past_a_break"],
        "recoveries": [note._asdict() for note in scan.recoveries],
    }
