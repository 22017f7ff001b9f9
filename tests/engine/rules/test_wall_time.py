"""No one wall clock can move the log's time, so a correction takes effect at once."""

import pytest

from coordinator.protocol.commands import Suspend
from tests.story import WALL_MS

HOUR_MS = 3_600_000


def logged_error_ms(cell):
    return cell.state.time.wall_ms - (WALL_MS + cell.now_ms)


@pytest.mark.parametrize("takes_over", [False, True])
@pytest.mark.parametrize("error_ms", [HOUR_MS, -HOUR_MS])
@pytest.mark.parametrize("clock", ["wall_error_ms", "broker_error_ms"])
def test_commands_work_while_one_clock_is_wrong_and_after(box, clock, error_ms, takes_over):
    setattr(box, clock, error_ms)
    if takes_over:
        box.take_over()
    assert (box.advance(leases=3).admit("during"), logged_error_ms(box)) == (None, 0)
    setattr(box, clock, 0)
    assert (box.do(Suspend, "box"), logged_error_ms(box)) == (None, 0)


def test_a_fast_worker_that_starts_a_cell_after_a_day_takes_the_brokers_time(cell):
    cell.now_ms += 24 * HOUR_MS
    cell.wall_error_ms = HOUR_MS
    assert (cell.take_over().admit("box"), logged_error_ms(cell)) == (None, 0)


def test_a_step_on_which_both_clocks_agree_is_logged_and_never_rewound(box):
    box.wall_error_ms = box.broker_error_ms = HOUR_MS
    assert (box.admit("early"), logged_error_ms(box)) == ("expired", HOUR_MS)
    box.wall_error_ms = box.broker_error_ms = 0
    assert (box.advance(3000).admit("later"), logged_error_ms(box)) == ("expired", HOUR_MS - 3000)
