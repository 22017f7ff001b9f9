"""Who is told to end the runtime of a generation that stops."""

import pytest

from coordinator import Fence, Fenced, SigningKey
from coordinator.protocol import commands as c
from tests.story import KEYS, Cell

RUNTIME = SigningKey.from_seed(bytes([6]) * 32)
STOPS = [
    (c.Revoke, {"generation": "1"}, "revoked"),
    (c.Delete, {}, "deleted"),
    (c.Restart, {"generation": "2"}, "restarted"),
]


@pytest.fixture
def cell():
    (cell := Cell()).join("a")
    cell.admit("box", runtime_key=RUNTIME.public.raw, runtime_address="pod:7443")
    return cell


@pytest.mark.parametrize(("kind", "fields", "cause"), STOPS)
def test_a_suspended_sandboxs_runtime_is_told_once_and_only_it_believes(cell, kind, fields, cause):
    cell.do(c.Suspend, "box")
    assert cell.replicas["a"].table.to_terminate == []
    cell.do(kind, "box", **fields)
    cell.do(kind, "box", **fields)
    [told] = cell.replicas["a"].table.to_terminate
    assert (told.runtime_address, told.runtime_key) == ("pod:7443", RUNTIME.public.raw)
    fence = Fence(RUNTIME, root=KEYS.root.public, sandbox="box")
    assert fence.terminate(told.termination) == cause
    with pytest.raises(Fenced, match="for good"):
        fence.accept("a grant", "a proof")
    for other in ({"sandbox": "other"}, {"sandbox": "box", "generation": "2"}):
        with pytest.raises(Fenced, match="another sandbox or generation"):
            Fence(RUNTIME, root=KEYS.root.public, **other).terminate(told.termination)


def test_another_replica_tells_it_since_its_owner_may_be_cut_off(cell):
    other = cell.join("b")
    cell.silence("a").do(c.Revoke, "box", generation="1")
    assert [each.sandbox for each in other.table.to_terminate] == ["box"]
