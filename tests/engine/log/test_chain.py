"""The reader's rule, row by row."""

import pytest

from coordinator import SigningKey
from coordinator.engine.leader.leader import Deposed
from coordinator.engine.log.chain import Chain, Skipped, open_head
from coordinator.errors import Halted
from coordinator.protocol import events as e
from coordinator.protocol.codec import decode
from coordinator.protocol.frames import Frame, Purpose, signed_bytes
from coordinator.protocol.records import Batch, BatchTime, Claim, Decision, Head
from coordinator.protocol.reports import Heartbeat
from tests.story import KEYS, Cell


@pytest.fixture
def cell():
    cell = Cell()
    cell.join("a")
    cell.admit("box")
    return cell


@pytest.fixture
def chain(cell):
    return cell.replay()


def claim(term, nonce=0, key=KEYS.cell):
    body = Claim(incarnation=0, term=term, nonce=bytes([nonce]) * 16, worker="w")
    return signed_bytes(key, Purpose.CLAIM, "default", body)


def batch(chain, key=KEYS.cell, cell="default", **changes):
    tip = chain.end
    fields = {"term": tip.term, "claim": tip.claim, "seq": tip.seq + 1, "previous": tip.hash}
    fields |= {"incarnation": 0, "time": chain.state.time, "inputs": {}, "decisions": ()}
    return signed_bytes(key, Purpose.BATCH, cell, Batch(**{**fields, **changes}))


def append(chain, data):
    return chain.read(chain.offset, data)


def test_a_higher_claim_fences_the_older_term(chain):
    late = batch(chain)
    assert isinstance(append(chain, claim(2)), Claim)
    assert append(chain, late) == Skipped("term 1 is fenced, or its claim lost", fenced=True)
    assert isinstance(append(chain, batch(chain)), Batch)


def test_of_two_claims_on_one_term_the_first_wins_and_nothing_halts(chain):
    loser = claim(2, nonce=2)
    append(chain, claim(2, nonce=1))
    assert isinstance(append(chain, loser), Skipped)
    assert isinstance(append(chain, batch(chain, claim=decode(Frame, loser).digest)), Skipped)
    assert isinstance(append(chain, batch(chain)), Batch)


def test_the_whole_log_repeated_changes_nothing(cell, chain):
    before = chain.state.copy(), chain.tip
    assert all(isinstance(append(chain, data), Skipped) for data in cell.log)
    assert (chain.state.copy(), chain.tip) == before


def test_what_no_cell_key_signed_for_the_log_is_skipped_and_reported(cell, chain):
    for data in (
        b"",
        b"junk",
        claim(9, key=SigningKey.generate()),
        claim(9, key=KEYS.root),
        batch(chain, key=KEYS.operator),
        batch(chain, cell="other"),
        batch(chain)[:-1] + b"?",
        cell.publications[-1].head,
        signed_bytes(KEYS.cell, Purpose.GENESIS, "default", BatchTime()),
    ):
        assert append(chain, data).foreign
    assert isinstance(append(chain, batch(chain)), Batch)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"seq": 99}, "batch 99 follows"),
        ({"previous": bytes(32)}, "does not follow"),
        ({"term": 5, "claim": bytes(32)}, "claim on term 5 is missing"),
        ({"time": BatchTime()}, "time fell"),
    ],
)
def test_a_signed_break_in_the_chain_halts_and_names_the_offset(chain, changes, why):
    with pytest.raises(Halted, match=f"offset {chain.offset}: .*{why}"):
        append(chain, batch(chain, **changes))


def test_a_signed_record_that_does_not_fit_its_level_halts(chain):
    with pytest.raises(Halted, match="does not fit format level 2"):
        append(chain, signed_bytes(KEYS.cell, Purpose.BATCH, "default", {"seq": "x"}, 2))


def test_a_signed_second_owner_halts(cell, chain):
    second = e.SessionReserved(
        workspace="default", sandbox="box", epoch=2, replica=cell.replicas["a"].id, activate_by_ms=1
    )
    with pytest.raises(Halted, match="not pending got an owner"):
        append(chain, batch(chain, decisions=(Decision(events=(second,)),)))


def test_a_signed_restart_of_a_sandbox_that_was_never_admitted_halts(cell, chain):
    [admitted] = cell.events("sandbox_admitted")
    restart = e.SandboxRestarted(
        workspace="default",
        sandbox="x",
        generation="2",
        binding=admitted.binding,
        cause="restarted",
    )
    with pytest.raises(Halted, match=f"offset {chain.offset}: .*never admitted"):
        append(chain, batch(chain, decisions=(Decision(events=(restart,)),)))


def test_a_cell_read_from_another_partition_halts(cell):
    with pytest.raises(Halted, match="made on partition 0"):
        Chain("default", 1, KEYS.root.public).read(0, cell.log[0])


def test_any_record_altered_removed_or_swapped_is_detected(cell):
    head = open_head(cell.publications[-1].head, "default", frozenset([KEYS.cell.public.raw]))
    whole = list(cell.log)

    def detected(log):
        cell.log = log
        try:
            return cell.replay().lacks(head)
        except Halted:
            return True

    assert not detected(whole)
    for at, data in enumerate(whole):
        before, after = whole[:at], whole[at + 1 :]
        assert detected(before + after)
        assert detected(before + after[:1] + [data] + after[1:]) or not after
        for byte in range(0, len(data), 17):
            altered = data[:byte] + bytes([data[byte] ^ 1]) + data[byte + 1 :]
            assert detected([*before, altered, *after])


def test_a_leader_shown_a_head_that_it_lacks_stops(cell):
    head = Head(incarnation=0, seq=cell.leader.chain.end.seq, hash=bytes(32))

    def echo(key):
        signed = signed_bytes(key, Purpose.HEAD, "default", head)
        cell.replicas["a"].send(Heartbeat(number=99, applied=0, leased=True, head=signed))
        cell.run()

    echo(SigningKey.generate())
    with pytest.raises(Deposed):
        echo(KEYS.cell)
