"""The tokens that a Fence and a Verifier are shown."""

from types import SimpleNamespace
from unittest.mock import AsyncMock

from coordinator import Fenced
from coordinator.protocol import tokens
from coordinator.protocol.claims import Activation, Grant, Proof, Receipt, Termination
from coordinator.protocol.values import digest_of
from coordinator.sdk.fence import Fence
from coordinator.sdk.verifier import Verifier
from coordinator.testing.clock import ManualClock
from tests.contract.history import RUNTIME
from tests.fuzz import corpus
from tests.fuzz.cell import prototype
from tests.fuzz.harness import target
from tests.fuzz.signing import parts_of
from tests.story import KEYS

INPUTS = 16


def _fence(sandbox="box", **more):
    """Its nonce and its challenge are those of the history, in place of random ones."""
    fence = Fence(RUNTIME, root=KEYS.root.public, sandbox=sandbox, clock=ManualClock(), **more)
    fence._nonce, fence._challenges = bytes(range(16)), {"challenge": None}
    return fence


def _proof(key, grant, sandbox="box"):
    digest = digest_of(grant.encode(errors="replace"))
    session = {"cell": "default", "workspace": "default", "sandbox": sandbox, "epoch": 1}
    return tokens.issue(key, Proof(**session, challenge="challenge", grant_digest=digest))


def _accepts(fence, grant, proof):
    try:
        receipt = tokens.verify(Receipt, fence.accept(grant, proof), RUNTIME.public)
    except Fenced:
        assert (fence.epoch, fence.frozen) == (0, True)
        return False
    assert receipt.session()[:5] == ("default", "default", "box", "1", fence.epoch)
    assert fence.frozen
    return True


@target(Grant, rounds=8)
def grants(fuzz):
    recorded_history = corpus.recorded_history()
    for _ in range(INPUTS):
        given = fuzz.token(recorded_history.tokens["grant"], KEYS.cell)
        fuzz.record(
            given, _accepts(_fence(), given.data, _proof(recorded_history.replica_key, given.data))
        )


@target(Proof, rounds=6)
def proofs(fuzz):
    recorded_history = corpus.recorded_history()
    for _ in range(INPUTS):
        fence, given = (
            _fence(),
            fuzz.token(recorded_history.tokens["proof"], recorded_history.replica_key),
        )
        accepted = _accepts(fence, recorded_history.tokens["grant"], given.data)
        fuzz.record(given, accepted)
        if not accepted:
            assert _accepts(
                fence, recorded_history.tokens["grant"], recorded_history.tokens["proof"]
            )


@target(Activation, rounds=8)
def activations(fuzz):
    samples, fence = corpus.recorded_history().tokens, _fence()
    fence.accept(samples["grant"], samples["proof"])
    for _ in range(INPUTS):
        given = fuzz.token(samples["activation"], KEYS.cell)
        try:
            fence.activate(given.data)
        except Fenced:
            assert fence.frozen
        else:
            assert parts_of(given.data)[1]["epoch"] == fence.epoch == 1
        fuzz.record(given, not fence.frozen)
        fence.freeze()
    fence.activate(samples["activation"])
    assert not fence.frozen


@target(Termination, rounds=8)
def terminations(fuzz):
    for _ in range(INPUTS):
        given = fuzz.token(corpus.recorded_history().tokens["termination"], KEYS.cell)
        try:
            cause = _fence("moves", generation="1").terminate(given.data)
        except Fenced:
            cause = None
        else:
            claims = parts_of(given.data)[1]
            assert [claims[x] for x in ("sandbox", "generation", "cause")] == ["moves", "1", cause]
        fuzz.record(given, cause is not None)


@target(Proof, rounds=8)
async def verifier_proofs(fuzz):
    cell = prototype()
    follower = SimpleNamespace(
        chain=cell.reader,
        current=AsyncMock(return_value=cell.reader),
        cell_time_ms=AsyncMock(return_value=cell.state.time.cell_ms),
    )
    verifier, key = Verifier([follower], "default", 1), cell.replicas["a"].table.key
    for _ in range(INPUTS):
        given = fuzz.token(_proof(key, "", "live"), key)
        try:
            status = await verifier.verify("live", epoch=1, challenge="challenge", proof=given.data)
        except Fenced:
            status = None
        else:
            claims = parts_of(given.data)[1]
            assert status == cell.status("live")
            assert [claims[x] for x in ("sandbox", "epoch", "challenge")] == [
                "live",
                1,
                "challenge",
            ]
        fuzz.record(given, status)
