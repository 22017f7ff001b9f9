"""The fixed seeds, and what makes a seed worth trusting."""

import json
import subprocess
import sys
from collections import Counter

import pytest
from click.testing import CliRunner

from coordinator.chaos.checker.check import check_history
from coordinator.chaos.report import Report
from coordinator.chaos.simulation.faults import FAULTS
from coordinator.chaos.simulation.network import NetworkFault
from coordinator.chaos.simulation.run import simulate
from coordinator.chaos.simulation.seeds import reports
from coordinator.cli import coordinator
from coordinator.transport.ports import LEADER
from tests.chaos.test_mutants import no_tombstones
from tests.real.conftest import coordinator_json

SEEDS = range(40)
DIGEST = """
import hashlib
from coordinator.chaos.simulation.run import simulate
print([hashlib.sha256(repr(simulate(seed)).encode()).hexdigest() for seed in {}])
"""


def test_the_fixed_seeds_pass_and_reach_rare_states():
    total = Report()
    for report in reports(SEEDS, jobs=1):
        total.add(report)
    assert (total.findings, total.verdict) == ([], "passed")
    assert set(total.faults) == {*FAULTS, "deploy"}
    rare = {
        *("batch of a sealed term", "repeated batch"),
        *("stale write that a fence refused", "session reopened at its epoch", "call unknown"),
        *("replica_ended: expired", "cold start from a snapshot", "repair of Redis"),
        *("asked: raise_level", "deletions_compacted", "leases_renewed"),
        "push to the leader",
    }
    assert rare - set(total.states) == set()


@pytest.mark.parametrize("seed", [2313, 2685])
def test_work_after_a_lapse_and_a_spread_that_waits_for_a_slow_program_pass(seed):
    assert check_history(simulate(seed)[0]).violations == []


def test_an_append_that_lands_after_its_leader_was_replaced_is_fenced():
    async def nemesis(cluster, end):
        [leader] = [node for node, runner in cluster.workers.items() if runner.role == "leader"]
        cluster.network.faults = [NetworkFault(leader.process, directions={"up"}, delay_s=12)]
        await cluster.clock.sleep(20)
        cluster.network.faults = []

    verdict = check_history(simulate(1, nemesis)[0])
    assert (verdict.violations, verdict.counts["batch of a sealed term"] > 0) == ([], True)


def test_a_leader_stops_listening_to_a_flood_of_pushes_and_later_listens_again():
    listeners = []

    async def nemesis(cluster, end):
        for copies, wait_s in ((100, 0.2), (600, 0.2), (0, 15), (0, 0)):
            listeners.append(cluster.network.push(LEADER, b"junk", copies))
            await cluster.clock.sleep(wait_s)

    assert (check_history(simulate(1, nemesis)[0]).violations, listeners) == ([], [1, 1, 0, 1])


def test_waiting_is_excused_when_an_operator_has_cordoned_every_replica():
    async def nemesis(cluster, end):
        for replica in await cluster.clients.operator.replicas():
            await cluster.clients.operate("cordon", replica.id)
        await cluster.workload.populate(1, 0)

    history, _ = simulate(1, nemesis)
    assert "waiting_for_capacity" in history.final_state.reasons.values()
    assert check_history(history).violations == []


@pytest.mark.long
def test_a_seed_gives_the_same_bytes_in_any_process_and_after_any_other():
    def digests(seeds, hash_seed):
        command, environment = (
            [sys.executable, "-c", DIGEST.format(seeds)],
            {"PYTHONHASHSEED": hash_seed},
        )
        return json.loads(subprocess.check_output(command, env=environment).replace(b"'", b'"'))

    forwards = digests([1, 2, 3], "1")
    assert (digests([3, 2, 1], "2")[::-1], len(set(forwards))) == (forwards, 3)


def test_the_command_reports_counts_and_writes_a_page(tmp_path):
    done = coordinator_json(
        "chaos", "simulate", "--seed", 2, "--seeds", 2, "--jobs", 2, cwd=tmp_path
    )
    assert (done["ok"], done["violations"], done["runs"]) == (True, 0, {"passed": 2})
    assert min(done["faults"], done["operations"]) > 0
    assert "Simulation of seeds 2 to 3" in (tmp_path / "chaos-report.html").read_text()
    nowhere = coordinator_json("chaos", "simulate", "--report", tmp_path / "no" / "x", code=2)
    assert "cannot write" in nowhere["message"]


@pytest.mark.long
def test_a_violation_exits_1_and_prints_the_command_that_repeats_it(monkeypatch, tmp_path):
    def run(*arguments):
        arguments = [*arguments, "--report", str(tmp_path / "page.html")]
        return CliRunner().invoke(coordinator, arguments, standalone_mode=False)

    no_tombstones(monkeypatch)
    many = run("chaos", "simulate", "--seeds", "8", "--jobs", "1")
    repeat = many.stdout.partition("Repeat it with: coordinator ")[2].splitlines()[0]
    one = run(*repeat.split(), "--json")
    found = json.loads(one.stdout)
    assert (many.return_value, one.return_value, found["ok"]) == (1, 1, False)
    assert found["findings"][0]["text"] in many.stdout


@pytest.mark.parametrize(
    ("passed", "verdict"), [(0, "inconclusive"), (8, "inconclusive"), (9, "passed")]
)
def test_quiet_seeds_pass_only_as_a_few_among_many(passed, verdict):
    assert Report(runs=Counter(passed=passed, inconclusive=1)).verdict == verdict
