"""What is read from the topic of decision records, to which any tenant's supervisor may write."""

import json

from coordinator.ops.requests.batches import BatchVerifier
from coordinator.protocol.frames import Purpose
from coordinator.protocol.request_records import compressed, message_key
from coordinator.transport.ports import Record
from tests.fuzz import corpus
from tests.fuzz.harness import target
from tests.fuzz.mutate import dump, pack
from tests.fuzz.signing import Input, body_of, sign_frame
from tests.story import KEYS

EVENT = {
    "time": 1,
    "action": "Denied",
    "activity_name": "GET",
    "metadata": {"uid": "1", "correlation_uid": "1"},
    "dst_endpoint": {"domain": "example.com", "port": 443},
    "http_request": {"url": {"scheme": "https", "path": "/"}},
    "unmapped": {"call": {"kind": "query", "fields": ["a"]}},
}


def _opened(data):
    record = Record(0, message_key("default", "default", "box"), data)
    batch = BatchVerifier([KEYS.root.public], "default").open(record)
    for row, event in batch.records if batch else ():
        assert (row.workspace, row.sandbox) == (event["metadata"]["tenant_uid"], "box")
        json.dumps([row.document(), row.request, event], allow_nan=False)
    return batch


@target(Purpose.REQUESTS, rounds=8)
def request_batches(fuzz):
    [sample], key = corpus.frames("requests"), corpus.recorded_history().replica_key
    for _ in range(16):
        given = fuzz.frame(sample, key)
        fuzz.record(given, _opened(given.data))
        line = fuzz.mutate.encoded(EVENT, dump)
        body = pack(body_of(sample) | {"records": compressed([line])})
        fuzz.record(Input(line), _opened(pack(sign_frame(key, "requests", body))))
