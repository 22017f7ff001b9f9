"""A program written against a release must keep working in every later one."""

import re

import pytest

from coordinator import Authority
from coordinator.cli.serve import serve
from tests.contract.surface import ROOT, lacking, present, recorded


def test_nothing_that_was_recorded_has_gone():
    assert lacking(recorded(), present()) == {}


def test_nothing_is_public_by_accident():
    assert lacking(present(), recorded()) == {}, "make it private, or run `make schemas`"


def test_the_docs_show_every_promised_class_member_and_metric():
    pages = ROOT / "README.md", *ROOT.glob("docs/**/*.md")
    code = re.findall(r"```.*?```|`[^`]+`", "".join(p.read_text() for p in pages), re.DOTALL)
    shown = set(re.findall(r"\w+", " ".join(code)))
    promised = {
        (thing, name)
        for thing, parts in recorded().items()
        if thing.startswith(("class ", "metric "))
        for name in (thing.split()[1], *filter(str.isidentifier, parts))
    }
    shown.add("Lab")  # the docs know it as the `lab` fixture
    assert sorted((thing, name) for thing, name in promised if name not in shown) == []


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
