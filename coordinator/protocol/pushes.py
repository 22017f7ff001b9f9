"""An envelope that is pushed to the leader through Redis, in place of being put on its lane.

Only messages that `coordinator recover` never reads may be pushed. Redis can replay what it
carries, so each push names a ticket that the leader gave its sender, and a number that must rise.
"""

from coordinator.protocol import commands as c
from coordinator.protocol import reports as r
from coordinator.protocol.values import Bytes, Count, Incoming, Nonce

PUSHED_COMMANDS = (c.Suspend, c.Resume, c.Inspect)
PUSHED_REPORTS = (r.Activate, r.Applied)
PATIENCE_S = 0.25
"""When pushes have had no answer for this long, they are sent again through Kafka."""
LONGEST_WAIT_S = 0.75
"""A push is sent again after this long even if others are being answered. It is less than the
shortest `activation_ms`."""


class Push(Incoming):
    """The body of a message on the leader's channel."""

    ticket: Nonce
    number: Count
    body: Bytes
    """`Requests` from a client, or `Reports` from a replica."""
