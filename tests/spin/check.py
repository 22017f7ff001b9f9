"""Search the Promela models exhaustively. See docs/concepts/model.md.

The sound models must hold. Every other variant must fail, and on the property that it names, which
shows that the property can fail and that the model reaches the races that matter.
"""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
BOUNDS = ("RECORDS", "OFFSETS", "LEASE", "BEATS", "EPOCHS", "FENCE_EPOCHS")
MAX_BOUND = 50
"""The models count in bytes, which would wrap in silence."""
MAX_DEPTH = 100_000
MAX_MEMORY_MB = 8192


class Variant(NamedTuple):
    model: str
    options: str = ""
    breaks: str | None = None


VARIANTS = (
    Variant("log"),
    Variant("log", "REACH_TAKEOVER", "unreached"),
    Variant("log", "NO_SEALING", "older_terms_fenced"),
    Variant("log", "PUBLISH_BEFORE_ACCEPT", "only_accepted_visible"),
    Variant("log", "TRUST_THE_BROKER", "only_accepted_visible"),
    Variant("log", "NO_SEQUENCE", "epochs_rise"),
    Variant("log", "NO_REPEAT_RULE", "never_halts"),
    Variant("lease"),
    Variant("lease", "REACH_CONFIRMED_HANDOVER", "unreached"),
    Variant("lease", "REACH_WAITED_HANDOVER", "unreached"),
    Variant("lease", "REACH_REVOCATION", "unreached"),
    # A search stops at its first error. Where a fault breaks both properties, the bounds rule one
    # out: two owners need two epochs, and a late revocation needs a revocation.
    Variant("lease", "COUNT_FROM_RECEIPT REVOCATIONS=0", "one_owner"),
    Variant("lease", "NO_DIRECTIVE_NUMBER REVOCATIONS=0", "one_owner"),
    Variant("lease", "NO_DIRECTIVE_NUMBER EPOCHS=1", "bounded_revocation"),
    Variant("lease", "NO_WAIT", "one_owner"),
    Variant("lease", "TAKEOVER_RUNS_AHEAD REVOCATIONS=0", "one_owner"),
    Variant("fence"),
    Variant("fence", "REACH_LATE_WRITE", "unreached"),
    Variant("fence", "NO_EPOCH_CHECK", "no_lower_epoch"),
)


class NoVerdict(Exception):
    """The search did not run to an end, so it shows nothing either way."""


def run(command: list[str], folder: str) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    output = done.stdout + done.stderr
    if done.returncode != 0:
        raise NoVerdict(f"`{shlex.join(command)}` exited with {done.returncode}:\n{output}")
    return output


def search(variant: Variant, bounds: dict[str, str], compiler: str) -> str:
    """Build and run the verifier, and return its report."""
    defines = dict(bounds)
    for option in variant.options.split():
        name, _, value = option.partition("=")
        defines[name] = value or "1"
    with tempfile.TemporaryDirectory(prefix="model-") as folder:
        source = Path(shutil.copy(HERE / f"{variant.model}.pml", folder)).name
        options = [f"-D{name}={value}" for name, value in defines.items()]
        run(["spin", f"-P{compiler} -E -x c", *options, "-a", source], folder)
        # Optimizing takes longer than a search that stops at an error.
        speed = "-O0" if variant.breaks or variant.model == "fence" else "-O1"
        limits = ["-DSAFETY", "-DNOREDUCE", f"-DMEMLIM={MAX_MEMORY_MB}"]
        run([compiler, speed, "-w", *limits, "-o", "pan", "pan.c"], folder)
        # -E: a run may stop anywhere, since only safety is checked.
        return run(["./pan", f"-m{MAX_DEPTH}", "-E", "-n"], folder)


def read_report(report: str) -> tuple[str | None, int]:
    """Return the property that failed, if any, and the number of states."""
    states = re.search(r"(\S+) states, stored", report)
    if states is None or "Full statespace search" not in report:
        raise NoVerdict(f"there was no full search:\n{report}")
    if re.search(r"max search depth too small|MEMLIM|out of memory", report):
        raise NoVerdict(f"the search ran out of depth or memory:\n{report}")
    count = int(float(states[1]))
    if failed := re.search(r"assertion violated (\w+) \(at depth", report):
        return failed[1], count
    if "errors: 0\n" not in report or "Search not completed" in report:
        raise NoVerdict(f"the search stopped early:\n{report}")
    return None, count


def describe(broken: str | None) -> str:
    return {None: "holds", "unreached": "is reached"}.get(broken, f"breaks {broken}")


def bound(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if name not in BOUNDS or not 1 <= int(value) <= MAX_BOUND:
        raise argparse.ArgumentTypeError(f"set one of {', '.join(BOUNDS)} to 1..{MAX_BOUND}")
    return name, str(int(value))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.spin.check", description=__doc__)
    parser.add_argument("bounds", nargs="*", type=bound, metavar="BOUND=N", help=", ".join(BOUNDS))
    bounds = dict(parser.parse_args().bounds)
    compiler = next(filter(shutil.which, ("cc", "gcc", "clang")), None)
    for tool, found in (("spin", shutil.which("spin")), ("a C compiler", compiler)):
        if not found:
            print(f"{tool} is not on PATH. On Debian: apt-get install spin gcc", file=sys.stderr)
            return 1
    wrong = 0
    for variant in VARIANTS:
        name = f"{variant.model} {variant.options or '(sound)'}"
        try:
            broken, states = read_report(search(variant, bounds, compiler))
        except NoVerdict as error:
            ok, verdict = False, f"no verdict: {error}"
        else:
            ok, verdict = broken == variant.breaks, f"{describe(broken):<29}{states:>11,} states"
            if not ok:
                verdict += f"; expected: {describe(variant.breaks)}"
        wrong += not ok
        print(f"{'ok' if ok else 'FAIL':<5}{name:<41}{verdict}", flush=True)
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
