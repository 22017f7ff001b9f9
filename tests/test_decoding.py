"""What a message may cost to decode, before anyone knows whether to believe it."""

import msgpack
import pytest

from coordinator import InvalidInput
from coordinator.crypto.frames import Frame
from coordinator.model.codec import decode, encode
from coordinator.model.reports import Join, Reports
from coordinator.model.values import MAX_ENVELOPE_MESSAGES, AboutSandbox


@pytest.mark.parametrize("empty", [[], {}])
def test_a_tree_of_short_lists_is_refused_before_it_is_built(empty):
    with pytest.raises(InvalidInput, match="within the limits"):
        decode(Frame, msgpack.packb([[empty] * 256] * 256))


def test_the_envelope_with_the_most_lists_and_maps_is_within_the_limits():
    serves = AboutSandbox(workspace="default", sandbox="box")
    join = Join(name="a", capacity=1, enrolment=b"", serves=serves)
    fullest = Reports(ownership_partition=0, reports=(join,) * MAX_ENVELOPE_MESSAGES)
    assert decode(Reports, encode(fullest)) == fullest
