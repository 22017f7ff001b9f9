"""Rotating the keys that clients must check for themselves."""

import pytest

from coordinator import InvalidInput, Refused, SigningKey
from coordinator.protocol.frames import Purpose
from coordinator.protocol.replies import Replies
from coordinator.protocol.trust import TrustStore
from coordinator.transport.ports import Topic
from tests.worker.test_workers import replayed

NEW = SigningKey.generate()


def replies(cell):
    channel = cell.operator._channel
    records = cell._servers.topics[Topic.REPLIES, channel._inbox.partition].records
    return [record.value for record in records if record.key == channel._client]


def read(cell, trust, data):
    return trust.open(Replies, Purpose.REPLIES, data, cell.operator._channel._cipher)


async def test_the_cell_key_rotates_while_an_old_worker_is_paused(cell, handler, owner):
    await cell.operator.certify(NEW.public, "cell", cell._keys.root)
    old, new = cell._worker, cell._start_worker(key=NEW)
    cell._links[old].cut()
    await cell.advance(6)
    await cell.operator.revoke_key(cell._keys.cell.public.id)
    cell._links[old].heal()
    cell._worker = new
    await cell.advance(5)
    old.control.assign(True)
    await cell.advance(20)
    assert (new.role, "not a current key" in old.halted) == ("leader", True)
    assert (await replayed(cell)).end == new.chain.end
    assert (handler.usable(), handler.cancelled) == ([("box", 1)], [])
    assert (await cell.authority.lookup("box")).phase == "active"

    trust, first, last = TrustStore([cell.root], "default"), replies(cell)[0], replies(cell)[-1]
    read(cell, trust, first)
    read(cell, trust, last)
    with pytest.raises(InvalidInput, match="has been revoked"):
        read(cell, trust, first)


async def test_the_root_rotates_with_a_period_in_which_clients_trust_both(cell):
    operator, old_root, new_root = cell.operator, cell._keys.root, SigningKey.generate()
    operator._channel._trust = TrustStore([old_root.public, new_root.public], "default")
    await operator.certify(new_root.public, "root", old_root)
    await operator.certify(NEW.public, "cell", new_root)
    with pytest.raises(Refused, match="certified a current cell key"):
        await operator.revoke_key(old_root.public.id)
    old, cell._worker = cell._worker, cell._start_worker(key=NEW)
    await old.hand_over()
    await cell.advance(1)
    for key in (cell._keys.cell, old_root):
        await operator.revoke_key(key.public.id)
    with pytest.raises(Refused, match="no current root"):
        await operator.certify(SigningKey.generate().public, "cell", old_root)
    read(cell, TrustStore([new_root.public], "default"), replies(cell)[-1])
    with pytest.raises(InvalidInput, match="no trusted root"):
        read(cell, TrustStore([old_root.public], "default"), replies(cell)[-1])
    assert (await replayed(cell)).end == cell._worker.chain.end
