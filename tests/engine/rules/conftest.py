import pytest

from tests.story import Cell


@pytest.fixture
def cell():
    """Every story ends by replaying its log."""
    cell = Cell()
    yield cell
    assert cell.replay().state.copy() == cell.state.copy()


@pytest.fixture
def box(cell):
    """`box` is active on replica a at epoch 1, and replica b is idle."""
    cell.join("a")
    cell.admit("box")
    cell.join("b")
    assert cell.where("box") == ("active", "a", 1)
    return cell
