"""Input that no correct peer sends: what it may cost to decode, and how it is refused."""

from unittest.mock import AsyncMock

import msgpack
import pytest
from pydantic import RootModel, ValidationError

from coordinator import InvalidInput, SigningKey, Unavailable
from coordinator.config import RedisSettings
from coordinator.protocol.codec import decode, encode
from coordinator.protocol.declaration import Declaration
from coordinator.protocol.directives import Notice
from coordinator.protocol.frames import Frame, Purpose, signed_bytes
from coordinator.protocol.replies import Replies
from coordinator.protocol.reports import Join, Reports
from coordinator.protocol.values import MAX_ENVELOPE_MESSAGES, AboutSandbox
from coordinator.transport.ports import Checkpoint
from coordinator.transport.redis.reader import RedisProjectionReader
from tests.story import KEYS, Cell


@pytest.mark.parametrize("empty", [[], {}])
def test_a_tree_of_short_lists_is_refused_before_it_is_built(empty):
    with pytest.raises(InvalidInput, match="within the limits"):
        decode(Frame, msgpack.packb([[empty] * 256] * 256))


def test_the_envelope_with_the_most_lists_and_maps_is_within_the_limits():
    serves = AboutSandbox(workspace="default", sandbox="box")
    join = Join(name="a", capacity=1, enrolment=b"", serves=serves)
    fullest = Reports(ownership_partition=0, reports=(join,) * MAX_ENVELOPE_MESSAGES)
    assert decode(Reports, encode(fullest)) == fullest


@pytest.mark.parametrize(
    ("model", "purpose"), [(Notice, Purpose.NOTICE), (Replies, Purpose.REPLIES)]
)
def test_a_client_reads_a_body_only_if_a_cell_key_signed_it(model, purpose):
    cell = Cell()
    certificate = cell.state.keys[KEYS.cell.public.id].certificate
    body = {"directives": [[0]] * 1000, "replies": [[0]] * 1000, "certificate": certificate}
    for key, why in ((SigningKey.generate(), "for another key"), (KEYS.cell, "Field required")):
        with pytest.raises(InvalidInput, match=why):
            cell.trust.open(
                model, purpose, signed_bytes(key, purpose, "default", RootModel[dict](body))
            )


MANY = {f"n{number}": 0 for number in range(1000)}


@pytest.mark.parametrize(
    ("declared", "first"),
    [
        ({"api_keys": [0] * 1000}, ("api_keys", 0)),
        ({"workspaces": MANY}, ("workspaces", "n0")),
        ({"pools": {"a": MANY}}, ("pools", "a", "n0")),
        (MANY, ("n0",)),
    ],
)
def test_checking_a_declaration_stops_after_a_few_mistakes(declared, first):
    with pytest.raises(ValidationError) as caught:
        Declaration.model_validate({"version": 1, **declared})
    assert caught.value.errors()[0]["loc"] == first
    assert caught.value.error_count() <= 32


def test_every_entry_of_a_long_section_is_checked_and_kept():
    pools = {name: {} for name in MANY}
    assert list(Declaration(version=1, pools=pools).pools) == list(MANY)
    with pytest.raises(InvalidInput, match=r"^pools\.last: "):
        decode(Declaration, msgpack.packb({"version": 1, "pools": pools | {"last": 0}}))


async def test_a_version_in_redis_must_be_a_whole_number():
    projection = RedisProjectionReader(RedisSettings(url="redis://unused.invalid"), "default")
    projection._with_checkpoint = AsyncMock(
        side_effect=[(Checkpoint(), [(b"box", v)]) for v in (3.0, 3.5)]
    )
    assert await projection.changed("default", 0, 10) == (Checkpoint(), [("box", 3)])
    with pytest.raises(Unavailable, match="not whole"):
        await projection.changed("default", 0, 10)
