"""A set of 16-byte digests that takes little more than 16 bytes for each.

It is a list of buckets, and a bucket is its digests joined together. The list grows by linear
hashing: an insertion splits at most one bucket, so none has to move the whole set. Buckets are
immutable, so a copy of the list is a consistent copy of the set.
"""

from coordinator.protocol.values import digest_of

DIGEST_BYTES = 16
BUCKET_BYTES = 1024 * DIGEST_BYTES
"""Buckets of an eighth of this size leave the heap in pieces, which costs 6 bytes a digest."""

DigestSet = list[bytes]


def contains(buckets: DigestSet, item: bytes) -> bool:
    digest = digest_of(item)[:DIGEST_BYTES]
    return bool(buckets) and digest in buckets[_bucket_of(digest, len(buckets))]


def add(buckets: DigestSet, item: bytes) -> None:
    digest = digest_of(item)[:DIGEST_BYTES]
    if not buckets:
        buckets.append(b"")
    number = _bucket_of(digest, len(buckets))
    buckets[number] += digest
    if len(buckets[number]) > BUCKET_BYTES:
        _split_next(buckets)


def _bucket_of(digest: bytes, count: int) -> int:
    span = 1 << count.bit_length()
    number = int.from_bytes(digest[:4]) % span
    return number if number < count else number - span // 2


def _split_next(buckets: DigestSet) -> None:
    new = len(buckets)
    old = new - (1 << new.bit_length()) // 2
    halves, joined = {old: bytearray(), new: bytearray()}, buckets[old]
    for start in range(0, len(joined), DIGEST_BYTES):
        digest = joined[start : start + DIGEST_BYTES]
        halves[_bucket_of(digest, new + 1)] += digest
    buckets[old] = bytes(halves[old])
    buckets.append(bytes(halves[new]))
