"""Targets, and running one round of one.

A target is a function that sets up a receiver, gives it a few inputs from `fuzz`, asserts what must
hold, and tells `fuzz.record` whether each was accepted. Any exception is a failure. A round depends
only on its target, seed and number, so it can be repeated alone.
"""

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from random import Random
from typing import NamedTuple
from unittest.mock import patch

from nacl import bindings as sodium

from coordinator.protocol import codec
from coordinator.protocol.keys import SIGNATURE_BYTES, PublicKey
from tests.fuzz import corpus, signing
from tests.fuzz.mutate import Mutator

MAX_PROBLEMS = 2000
"""Validation does work for each error that it lists, so a sender must not choose how many."""


class FuzzTarget(NamedTuple):
    run: Callable
    covers: tuple[str, ...]
    """The frame purposes and token types that it mutates."""
    rounds: int
    """How many rounds the seeded pass runs."""


TARGETS = {}


def target(*covers, rounds):
    def register(run):
        kinds = tuple(str(getattr(kind, "TYPE", kind)) for kind in covers)
        TARGETS[run.__name__] = FuzzTarget(run, kinds, rounds)
        return run

    return register


class Fuzz:
    def __init__(self, seed):
        self.random = Random(seed)
        self.mutate = Mutator(self.random, corpus.vocabulary())
        self.tally = Counter()
        self.problems = 0
        """The most faults that one validation has listed since the last `record`."""
        self._verified = set()

    def frame(self, sample, key):
        return signing.frame(self.random, self.mutate, sample, key)

    def token(self, sample, key):
        return signing.token(self.random, self.mutate, sample, key)

    def record(self, given, accepted):
        assert not (given.forged and accepted), f"a forgery was accepted: {given.data!r:.2000}"
        assert not given.forged or self.problems <= MAX_PROBLEMS, "a forgery cost too much work"
        self.problems = 0
        self.tally.update(inputs=1, forged=given.forged, accepted=bool(accepted))
        if given.signature in self._verified:
            self.tally.update(["verified", given.kind])

    @contextmanager
    def watching(self):
        """Note which signatures the product itself finds good, and how much it validates."""
        by_openssl, by_sodium = PublicKey.verifies, sodium.crypto_sign_open
        explain = codec.explain_all

        def noted(signature, good):
            if good:
                self._verified.add(signature)
            return good

        def opened(signed, key):
            message = by_sodium(signed, key)
            noted(signed[:SIGNATURE_BYTES], True)
            return message

        def counted(problems):
            self.problems = max(self.problems, len(problems))
            return explain(problems)

        with (
            patch.object(PublicKey, "verifies", lambda k, s, m: noted(s, by_openssl(k, s, m))),
            patch.object(sodium, "crypto_sign_open", opened),
            patch.object(codec, "explain_all", counted),
        ):
            yield


def run_round(name, seed, number):
    """Run one round, and return how many inputs it tried and how far they got."""
    fuzz, run = Fuzz(f"{name} {seed} {number}"), TARGETS[name].run
    try:
        with fuzz.watching():
            if inspect.iscoroutinefunction(run):
                asyncio.run(run(fuzz))
            else:
                run(fuzz)
    except Exception as error:
        error.add_note(
            f"Repeat: python -m tests.fuzz --target {name} --seed {seed} --round {number}"
        )
        raise
    return fuzz.tally
