"""Unpacking compressed Kafka record batches within a limit.

Apache Kafka unpacks what a producer compressed, because `init` sets `compression.type`. Redpanda
and Confluent Cloud store a batch as it was sent, so any sender could hand a reader a batch that
inflates a thousandfold, or one in a codec that it lacks. Such a batch is read as one empty record,
which every reader rejects as malformed and then moves past.
"""

import struct
import zlib

from aiokafka.errors import CorruptRecordException
from aiokafka.record.memory_records import MemoryRecords
from aiokafka.record.util import calc_crc32c, encode_varint

MAX_BATCH_RECORDS = 2**18
"""More than fit in a batch of 1 MiB. Our own batches are a quarter of that size."""

_HEADER = struct.Struct(">qiibIhiqqqhii")
"""Kafka's record batch header, version 2."""
_LENGTH, _MAGIC, _CRC, _ATTRIBUTES, _LAST_DELTA, _COUNT = 1, 3, 4, 5, 6, 12
_LENGTH_ENDS, _CRC_ENDS = 12, 21
_CODEC_BITS, _GZIP = 0b111, 1


def uncompressed(data: bytes, limit: int) -> bytes:
    """Return the fetched batches with none compressed, and none inflated to over `limit` bytes.

    Once `limit` bytes have been inflated, the remaining batches are left for the next fetch.
    """
    parts, copied, start, inflated = [], 0, 0, 0
    while start + _HEADER.size <= len(data):
        header = list(_HEADER.unpack_from(data, start))
        end = start + _LENGTH_ENDS + header[_LENGTH]
        if header[_MAGIC] != 2 or not start + _HEADER.size <= end <= len(data):
            break
        if header[_ATTRIBUTES] & _CODEC_BITS or header[_COUNT] > MAX_BATCH_RECORDS:
            if calc_crc32c(data[start + _CRC_ENDS : end]) != header[_CRC]:
                raise CorruptRecordException("a checksum does not match")
            batch = _inflate(header, data[start + _HEADER.size : end], limit)
            parts += [data[copied:start], batch or _empty_record(header)]
            copied, inflated = end, inflated + (len(batch) if batch else limit)
            if inflated >= limit:
                return b"".join(parts)
        start = end
    return b"".join([*parts, data[copied:]])


def _inflate(header: list[int], packed: bytes, limit: int) -> bytes | None:
    if header[_ATTRIBUTES] & _CODEC_BITS != _GZIP or header[_COUNT] > MAX_BATCH_RECORDS:
        return None
    inflater = zlib.decompressobj(16 + zlib.MAX_WBITS)
    try:
        batch = _batch(header, header[_COUNT], inflater.decompress(packed, limit))
        for _ in MemoryRecords(batch).next_batch():  # the broker may not have looked inside
            pass
    except (zlib.error, CorruptRecordException, ValueError):
        return None
    return batch if inflater.eof else None


def _empty_record(header: list[int]) -> bytes:
    """Build a batch whose only record has no key or value, at the original's last offset."""
    record = bytearray(2)  # its attributes and its timestamp delta
    for number in (header[_LAST_DELTA], -1, -1, 0):  # offset delta, key, value and headers
        encode_varint(number, record.append)
    length = bytearray()
    encode_varint(len(record), length.append)
    return _batch(header, 1, bytes(length + record))


def _batch(original: list[int], count: int, records: bytes) -> bytes:
    header = original.copy()
    header[_LENGTH], header[_COUNT] = _HEADER.size - _LENGTH_ENDS + len(records), count
    header[_ATTRIBUTES] &= ~_CODEC_BITS
    header[_CRC] = calc_crc32c(_HEADER.pack(*header)[_CRC_ENDS:] + records)
    return _HEADER.pack(*header) + records
