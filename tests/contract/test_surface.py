"""A program written against a release must keep working in every later one."""

import pytest

from coordinator import Authority
from coordinator.cli.serve import serve
from tests.contract.surface import lacking, present, recorded


def test_nothing_that_was_recorded_has_gone():
    assert lacking(recorded(), present()) == {}


def test_nothing_is_public_by_accident():
    assert lacking(present(), recorded()) == {}, "make it private, or run `make schemas`"


@pytest.mark.parametrize("change", ["rename", "require", "drop a flag"])
def test_a_break_is_noticed(monkeypatch, change):
    async def renamed(self, name, *, workspace=None): ...

    async def demanding(self, sandbox, *, workspace=None, reason): ...

    if change == "drop a flag":
        monkeypatch.setattr(serve, "params", serve.params[1:])
    else:
        monkeypatch.setattr(Authority, "lookup", renamed if change == "rename" else demanding)
    broken = "command coordinator serve" if change == "drop a flag" else "call Authority.lookup"
    assert list(lacking(recorded(), present())) == [broken]
