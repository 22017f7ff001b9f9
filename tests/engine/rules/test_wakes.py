"""A sandbox that wakes at another address, or with another runtime key."""

import pytest
from msgspec.structs import replace

from coordinator.engine.rules.rows import RETIRED_KEYS_KEPT
from coordinator.protocol import commands as c
from coordinator.protocol.codec import pack
from coordinator.protocol.enums import Lane
from coordinator.protocol.keys import key_id
from tests.story import KEYS, NAME, Cell

BOX = {"workspace": NAME, "sandbox": "box"}


def key(number):
    return number.to_bytes(32)


@pytest.fixture
def cell():
    cell = Cell()
    cell.join("a")
    cell.admit("box", runtime_key=key(1), runtime_address="pod-1:7443", pins={"svid": "one"})
    return cell


def take(cell):
    return cell.replicas["a"].handler_runs["box"].assignment.take


@pytest.mark.parametrize("suspended", [True, False])
def test_the_next_owner_gets_the_new_runtime_in_the_same_generation(cell, suspended):
    if suspended:
        cell.do(c.Suspend, "box")
    assert cell.do(c.Resume, "box", runtime_key=key(2), runtime_address="[::1]:80") is None
    now = take(cell)
    assert (now.epoch, now.generation, now.pins) == (2, "1", {"svid": "one"})
    assert (now.runtime_key, now.runtime_address) == (key(2), "[::1]:80")
    assert cell.do(c.Resume, "box", runtime_key=key(2), runtime_address="[::1]:80") is None
    assert cell.where("box") == ("active", "a", 2)


def test_a_retired_or_revoked_key_is_refused_and_changes_nothing(cell):
    cell.do(c.Resume, "box", runtime_key=key(2))
    cell.send(c.RevokeKey(key=key_id(key(3))), KEYS.operator)
    assert cell.do(c.Resume, "box", runtime_key=key(1)) == "key_retired"
    assert cell.do(c.Resume, "box", runtime_key=key(3)) == "key_revoked"
    assert cell.do(c.Restart, "box", generation="2", runtime_key=key(1)) == "key_retired"
    assert (cell.where("box"), take(cell).runtime_key) == (("active", "a", 2), key(2))


def test_a_restart_keeps_the_address_unless_it_gives_one(cell):
    cell.do(c.Restart, "box", generation="2")
    assert take(cell).runtime_address == "pod-1:7443"
    cell.do(c.Restart, "box", generation="3", runtime_address="pod-3:7443")
    assert take(cell).runtime_address == "pod-3:7443"
    assert cell.do(c.Restart, "box", generation="3", runtime_address="x:1") == "already_admitted"


@pytest.mark.parametrize("address", ["pod", "pod:0", "pod:65536", "::1:80", "a b:1", "pod:80\n"])
def test_a_bad_address_is_named(address):
    with pytest.raises(ValueError, match="runtime_address"):
        c.Resume(**BOX, runtime_address=address)


@pytest.mark.long
def test_twenty_thousand_wakes_do_not_grow_the_row():
    cell = Cell()
    cell.admit("box", runtime_key=key(0))

    def size_after(wakes):
        for start in range(wakes.start, wakes.stop, 100):
            commands = []
            for number in range(start, start + 100):
                runtime = {"runtime_key": key(number), "runtime_address": f"pod-{number:05}:1"}
                commands += [c.Suspend(**BOX), c.Resume(**BOX, **runtime)]
            cell.put(Lane.COMMANDS, cell.envelope(map(cell.request, commands)))
            cell.run()
        return len(pack(replace(cell.row("box"), version=0)))

    assert size_after(range(1, 101)) == size_after(range(101, 20_001))
    assert (cell.row("box").runtime_key, cell.row("box").generation) == (key(20_000), "1")
    assert cell.do(c.Resume, "box", runtime_key=key(20_000 - RETIRED_KEYS_KEPT)) == "key_retired"
