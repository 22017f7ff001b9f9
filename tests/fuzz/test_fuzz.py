"""The seeded pass, and checks on the fuzzer itself."""

import shlex
from collections import Counter

import pytest

from coordinator.protocol.claims import Claims
from coordinator.protocol.frames import Frame, Purpose
from tests.fuzz.__main__ import main
from tests.fuzz.harness import run_round
from tests.fuzz.targets import TARGETS

SEED = 0


def tally_of(name):
    return sum((run_round(name, SEED, n) for n in range(TARGETS[name].rounds)), Counter())


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_holds_and_its_inputs_get_far_enough_to_matter(name):
    tally = tally_of(name)
    assert 0 < tally["accepted"] < tally["inputs"]
    if covers := TARGETS[name].covers:
        assert tally["forged"] > 0
        assert tally["verified"] >= tally["inputs"] / 7
        assert [kind for kind in covers if not tally[kind]] == []


def test_every_frame_purpose_and_token_type_has_a_target():
    def types_under(claims):
        for kind in claims.__subclasses__():
            yield from [kind.TYPE] if hasattr(kind, "TYPE") else []
            yield from types_under(kind)

    covered = {kind for target in TARGETS.values() for kind in target.covers}
    assert covered == {*map(str, Purpose), *types_under(Claims)}, "see tests/fuzz/harness.py"


def test_a_receiver_that_skips_the_signature_is_caught_and_the_failure_repeats(monkeypatch, capsys):
    monkeypatch.setattr(Frame, "authentic", lambda _: True)
    with pytest.raises(AssertionError, match="a forgery was accepted") as caught:
        tally_of("stored_heads")
    [note] = caught.value.__notes__
    assert main(shlex.split(note.removeprefix("Repeat: python -m tests.fuzz"))) == 1
    assert str(caught.value).splitlines()[0] in capsys.readouterr().err
