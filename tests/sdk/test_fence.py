import copy
import json

import jwt
import pytest

from coordinator import Fence, Fenced, InvalidInput, SigningKey
from coordinator.protocol import fence_claims, tokens
from coordinator.protocol.claims import Grant, Proof
from coordinator.protocol.values import digest_of
from coordinator.testing import MemoryCell
from tests.sdk.conftest import Recorder, where

KEY = SigningKey.generate()


class Attaching(Recorder):
    def __init__(self):
        super().__init__()
        self.fence, self.activations = None, []

    async def attach(self, session):
        activation = await session.activate(present(self.fence, session))
        self.activations.append(activation)
        self.fence.activate(activation)


def present(fence, session):
    return fence.accept(session.grant, proof(fence, session))


def proof(fence, session, grant=None):
    """Signed whether or not the SDK would still agree to."""
    digest = digest_of((grant or session.grant).encode())
    claims = Proof(
        cell="default",
        workspace="default",
        sandbox="box",
        epoch=1,
        challenge=fence.challenge(),
        grant_digest=digest,
    )
    return tokens.issue(session._table.key, claims)


def memory_image(fence):
    image = copy.copy(fence)
    image._challenges = {}
    return image


@pytest.fixture
async def cell():
    async with MemoryCell(receipts=True) as cell:
        yield cell


@pytest.fixture
async def handler(cell):
    handler = Attaching()
    handler.fence = cell.fence(KEY, "box")
    handler.replica = await cell.add_replica("a", handler)
    await cell.authority.admit("box", runtime_key=KEY.public, pins={"svid": "p"}, policy=b"one")
    await cell.settle()
    handler.fence.check(1)
    return handler


async def move(cell):
    await cell.authority.suspend("box")
    await cell.authority.resume("box")
    await cell.settle()


async def test_an_older_epoch_is_shut_out_for_good(cell, handler):
    await move(cell)
    fence, old = handler.fence, handler.sessions[0]
    with pytest.raises(Fenced, match="epoch 1 is shut out"):
        fence.check(1)
    with pytest.raises(Fenced, match="epoch 1 is shut out"):
        present(fence, old)
    with pytest.raises(Fenced, match="holds no grant"):
        fence.activate(handler.activations[0])
    fence.check(2)


async def test_a_long_suspend_resumes_on_fresh_authority_and_the_same_pins(cell, handler):
    await cell.authority.suspend("box")
    handler.fence.suspend()
    await cell.remove_replica(handler.replica)
    await cell.advance(400)
    await cell.authority.revise("box", policy=b"two")
    await cell.add_replica("b", handler)
    handler.fence.restore()
    await cell.authority.resume("box")
    assert await where(cell, "box") == ("active", "b", 2)
    old, new = handler.sessions
    assert (new.terms.policy, new.pins) == (b"two", old.pins)
    handler.fence.check(2)
    with pytest.raises(Fenced, match=r"expired .* wall clock"):
        present(cell.fence(KEY, "box"), old)


async def test_a_restored_memory_image_stays_frozen_until_a_fresh_grant(cell, handler):
    image = memory_image(handler.fence)
    await move(cell)
    image.restore()
    with pytest.raises(Fenced, match="shut out"):
        present(image, handler.sessions[0])
    present(image, handler.sessions[1])
    with pytest.raises(Fenced, match="predates"):
        image.activate(handler.activations[1])
    assert image.frozen
    handler.fence = image
    await move(cell)
    image.check(3)


@pytest.mark.parametrize(("restarted", "epoch"), [(False, 1), (True, 2)])
async def test_after_an_outage_the_owner_attaches_again(cell, handler, restarted, epoch):
    await cell.advance(310)
    await cell.authority.revise("box")
    await cell.settle()
    for link in cell._links.values():
        link.cut()
    await cell.advance(20 if restarted else 310)
    assert handler.usable() == []
    handler.fence.freeze()
    if restarted:
        handler.fence = cell.fence(KEY, "box")
    for link in cell._links.values():
        link.heal()
    await cell.advance(3)
    assert handler.usable() == [("box", epoch)]
    handler.fence.check(epoch)


async def test_a_grant_is_useless_without_its_key_and_a_proof_is_good_once(cell, handler):
    fence, session = cell.fence(KEY, "box"), handler.sessions[0]
    digest = digest_of(session.grant.encode())
    claims = Proof(
        cell="default",
        workspace="default",
        sandbox="box",
        epoch=1,
        challenge=fence.challenge(),
        grant_digest=digest,
    )
    with pytest.raises(Fenced, match="proof is not a JWT signed"):
        fence.accept(session.grant, tokens.issue(SigningKey.generate(), claims))
    once = session.prove(fence.challenge())
    fence.accept(session.grant, once)
    with pytest.raises(Fenced, match="no open challenge"):
        fence.accept(session.grant, once)
    with pytest.raises(Fenced, match="frozen"):
        fence.check(1)


async def test_only_the_cells_grant_for_this_run_is_accepted(cell, handler):
    fence, session = handler.fence, handler.sessions[0]
    header, claims = tokens.unverified(Grant, session.grant)
    higher = claims.model_copy(update={"epoch": 99})
    for grant in (
        tokens.issue(session._table.key, higher, crt=header["crt"]),
        tokens.issue(session._table.key, higher),
        jwt.encode(json.loads(higher.model_dump_json()), None, "none", {**header, "alg": "none"}),
        handler.activations[0],
        "junk",
        "x" * 100_000,
    ):
        with pytest.raises(Fenced):
            fence.accept(grant, proof(fence, session, grant))
    fence.check(1)
    for other in (cell.fence(KEY, "other"), cell.fence(KEY, "box", generation="2")):
        with pytest.raises(Fenced, match=r"for another (workspace or sandbox|generation)"):
            present(other, session)


async def test_a_grant_from_before_a_rotation_is_not_accepted_after_it(cell, handler):
    fence, session = handler.fence, handler.sessions[0]
    old = session.grant
    await cell.authority.revise("box", auth_epoch=1)
    await cell.settle()
    present(fence, session)
    with pytest.raises(Fenced, match="older revision"):
        fence.accept(old, proof(fence, session, old))


async def test_a_receipt_from_another_key_activates_nothing_and_says_so(cell, handler):
    handler.fence = cell.fence(SigningKey.generate(), "box")
    await move(cell)
    status = await cell.authority.lookup("box")
    assert (status.phase, status.reason, handler.usable()) == ("pending", "receipt_refused", [])


async def test_a_receipt_for_an_earlier_grant_activates_nothing(cell, handler):
    stale = present(handler.fence, handler.sessions[0])
    handler.attach = lambda session: session.activate(stale)
    await move(cell)
    assert (await cell.authority.lookup("box")).reason == "receipt_refused"


async def test_a_stock_library_checks_a_grant(cell, handler):
    key, grant = cell._keys.cell.public, handler.sessions[0].grant
    options = {"verify_exp": False}
    claims = jwt.decode(grant, key.native, ["EdDSA"], options, audience="coordinator:runtime")
    assert (claims["sandbox"], claims["epoch"], claims["auth_epoch"]) == ("box", 1, "0")
    assert jwt.get_unverified_header(grant)["kid"] == key.id


async def test_the_epoch_outlives_the_process(cell, handler, tmp_path):
    def start(sandbox="box"):
        path = tmp_path / "epoch"
        return Fence(KEY, root=cell.root, sandbox=sandbox, epoch_file=path, clock=cell._clock)

    handler.fence = start()
    image = memory_image(handler.fence)
    await move(cell)
    image.restore()
    assert start().epoch == image.epoch == 2
    with pytest.raises(Fenced, match="shut out"):
        present(start(), handler.sessions[1])
    with pytest.raises(InvalidInput, match="another sandbox"):
        start("other")
    (tmp_path / "epoch").write_text("")
    with pytest.raises(InvalidInput, match="damaged"):
        start()


def test_a_claim_that_the_fence_ignores_must_still_be_utf_8():
    certificate = fence_claims.Certificate(cell="default", incarnation=0, key="A" * 43)
    opening = certificate.to_json().removesuffix(b"}")
    assert certificate.from_json(opening + b',"later":"a"}') == certificate
    with pytest.raises(ValueError, match="utf-8"):
        certificate.from_json(opening + b',"later":"\xd6"}')
