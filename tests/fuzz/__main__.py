"""The long run. Each target gets an equal share of the time, and stops at its first failure."""

import argparse
import logging
import secrets
import sys
import time
import traceback
from collections import Counter

from tests.fuzz.harness import run_round
from tests.fuzz.targets import TARGETS

COLUMNS = ("rounds", "inputs", "forged", "verified", "accepted")


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(2**32))
    parser.add_argument("--target", action="append", choices=TARGETS, help="by default, all")
    parser.add_argument("--round", type=int, help="run only this round, to repeat a failure")
    options = parser.parse_args(arguments)
    print(f"seed {options.seed}", flush=True)

    tallies = {name: Counter() for name in options.target or TARGETS}
    spent, failed = dict.fromkeys(tallies, 0.0), []
    end = time.monotonic() + options.seconds
    while spent and (began := time.monotonic()) < end:
        name = min(spent, key=spent.get)
        number = tallies[name]["rounds"] if options.round is None else options.round
        try:
            tallies[name].update(run_round(name, options.seed, number), rounds=1)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        spent[name] += time.monotonic() - began
        if name in failed or options.round is not None:
            del spent[name]

    print(f"{'':20}", *(f"{column:>9}" for column in COLUMNS))
    for name, tally in {**tallies, "all": sum(tallies.values(), Counter())}.items():
        counts = (f"{tally[column]:9}" for column in COLUMNS)
        print(f"{name:20}", *counts, *["FAILED"] * (name in failed))
    return 1 if failed else 0


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # the product rightly warns about much of what it is given
    sys.exit(main())
