"""Notices that a cell's key has signed, but that no sound worker would send."""

from coordinator.model.directives import Notice
from tests.story import Cell


def test_a_second_take_ends_the_first_session():
    cell = Cell()
    owner = cell.join("a")
    cell.admit("box")
    first, ledger = owner.tenures["box"], owner.ledger
    again = first.assignment.take.model_copy(update={"number": ledger.applied + 1, "epoch": 2})
    ledger.receive(Notice(certificate="", replica=owner.id, directives=(again,)), owner.now)
    assert not first.usable
    assert [t.assignment.take.epoch for t in ledger.changed if not t.ended] == [2]
