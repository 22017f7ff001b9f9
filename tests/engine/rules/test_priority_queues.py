from hypothesis import given
from hypothesis import strategies as st

from coordinator.engine.rules.priority_queues import (
    STALE_ENTRIES_ALLOWED,
    DeadlineHeap,
    SortedIndex,
)


@given(st.lists(st.tuples(st.sampled_from("abcde"), st.none() | st.integers(0, 5))))
def test_both_queues_agree_with_sorting(changes):
    ranking, agenda, ranks = SortedIndex(), DeadlineHeap(), {}
    for key, rank in changes:
        ranking.set(key, rank)
        agenda.set(key, rank)
        ranks[key] = rank
        order = sorted((rank, key) for key, rank in ranks.items() if rank is not None)
        assert list(ranking) == order
        assert ranking.first() == agenda.first() == min(order, default=None)
        assert len(ranking) == len(agenda) == len(order)


def test_entries_that_went_stale_behind_the_first_do_not_pile_up():
    agenda = DeadlineHeap()
    agenda.set("first", 0)
    for rank in range(1, 10_000):
        agenda.set("restless", rank)
    assert len(agenda._heap) < 2 * STALE_ENTRIES_ALLOWED
    agenda.set("first", None)
    assert agenda.first() == (9_999, "restless")
