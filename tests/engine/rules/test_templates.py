"""An authority's own workspaces."""

from uuid import UUID

import pytest

from coordinator import SigningKey
from coordinator.protocol import commands as c
from tests.engine.log.test_snapshot import through_a_snapshot
from tests.story import KEYS, Cell

ONE, TWO, THREE = (str(UUID(int=n)) for n in (1, 2, 3))
RIVAL = SigningKey.from_seed(bytes([9]) * 32)
SHARED = {"placement": "gateway-group", "group": "g", "accept_cross_workspace": True}
TEMPLATES = {"default": {"pool": "shared", "quota": {"sandboxes": 1}}, "alone": {"pool": "alone"}}


def declare(cell, **options):
    terms = {"group": "g", "templates": TEMPLATES, "max_workspaces": 2}
    keys = {"default": KEYS.authority, "rival": RIVAL}
    return cell.apply(
        operators={"default": {"keys": [str(KEYS.operator.public)]}},
        authorities={name: {**terms, "keys": [str(key.public)]} for name, key in keys.items()},
        pools={"shared": {**SHARED, "receipts": "waived"}, "alone": {}},
        **options,
    )


@pytest.fixture
def cell():
    cell = Cell()
    assert declare(cell).refusal is None
    return cell


def create(cell, name, template="default", key=KEYS.authority):
    return cell.send(c.CreateWorkspace(workspace=name, template=template), key)


def delete(cell, name, key=KEYS.authority):
    return cell.send(c.DeleteWorkspace(workspace=name), key)


def test_a_workspace_has_its_templates_terms_and_never_returns(cell):
    assert (create(cell, ONE), create(cell, ONE, "alone")) == (None, None)
    assert cell.admit("a", workspace=ONE) is None
    assert cell.admit("b", workspace=ONE) == "quota_exceeded"
    assert cell.status("a", ONE).pool == "shared"
    assert through_a_snapshot(cell).copy() == cell.state.copy()
    assert (delete(cell, ONE), delete(cell, ONE)) == (None, None)
    assert (cell.run().status("a", ONE).phase, create(cell, ONE)) == ("deleted", "out_of_scope")


def test_it_touches_no_other_workspace_and_nothing_else_of_an_operators(cell):
    assert create(cell, ONE, key=RIVAL) is None
    for name in (ONE, "default", "acme", TWO.replace("2", "A")):
        assert (create(cell, name), delete(cell, name)) == ("out_of_scope",) * 2
    assert (delete(cell, TWO), create(cell, TWO, key=KEYS.operator)) == ("out_of_scope",) * 2
    assert cell.send(c.Describe()) == "out_of_scope"
    assert (create(Cell(), ONE), create(cell, TWO, "gold")) == ("out_of_scope", "unknown_name")


def test_its_limit_and_the_pools_placement_hold_and_a_deletion_frees_both(cell):
    assert (create(cell, ONE, "alone"), create(cell, TWO, "alone")) == (None, "wrong_placement")
    assert (create(cell, TWO), create(cell, THREE)) == (None, "quota_exceeded")
    assert (delete(cell, ONE), create(cell, THREE, "alone")) == (None, None)


def test_a_prune_spares_what_a_listed_authority_created(cell):
    create(cell, ONE)
    assert declare(cell, prune=True).refusal is None
    assert set(cell.state.live_workspaces()) == {ONE}


def test_templates_need_level_2_and_a_declared_pool():
    assert "needs format level 2" in declare(Cell(level=1)).refusal.detail
    refusal = Cell().apply(authorities={"a": {"templates": TEMPLATES}}).refusal
    assert refusal.path == ("authorities", "a", "templates", "default", "pool")
