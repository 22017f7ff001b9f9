"""When a replica gives up on its pushed activations."""

from coordinator.protocol.pushes import LONGEST_WAIT_S, PATIENCE_S
from coordinator.protocol.reports import Activate
from coordinator.sdk.replica.push_outbox import PushOutbox


def sent_at_time_zero(count):
    outbox = PushOutbox()
    for n in range(count):
        outbox.waiting[n] = Activate(workspace="w", sandbox=f"s{n}", epoch=1)
    assert len(outbox.take(0.0)) == count
    return outbox


def test_each_answer_gives_the_next_report_more_time_but_only_up_to_a_limit():
    outbox, due = sent_at_time_zero(10), []
    for answered in range(6):
        due.append(outbox.due_at(answered / 8))
        outbox.withdraw(answered)
    assert due == [PATIENCE_S, 0.375, 0.5, 0.625, LONGEST_WAIT_S, LONGEST_WAIT_S]
    assert (list(outbox.give_up()), outbox.due_at(1)) == ([6, 7, 8, 9], None)
