"""`coordinator chaos`."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import click

from coordinator.chaos.checker.check import TITLES
from coordinator.chaos.checker.history import Fault, History
from coordinator.chaos.real.fault_runs import FaultRun
from coordinator.chaos.real.run import RealRun, servers_for
from coordinator.chaos.real.scenarios import (
    ABOUT_MIXED,
    MIXED,
    SCENARIOS,
    WITH_A_SUPERVISOR,
    WITH_AGENTS,
)
from coordinator.chaos.real.supervisor_runs import SupervisorRun
from coordinator.chaos.report import Report
from coordinator.chaos.simulation import run as simulation
from coordinator.chaos.simulation.seeds import reports
from coordinator.cli import output
from coordinator.cli.base import Group, Seconds
from coordinator.cli.execution import run_async
from coordinator.cli.proxy import require_proxy_extra
from coordinator.cli.sidecar import require_sidecar_extra
from coordinator.errors import InvalidInput
from coordinator.ops.timeline import render
from coordinator.protocol.codec import printable
from coordinator.protocol.timing import DEFAULT_LEASE_MS, MAX_LEASE_MS

SHORTEST_LEASE_S = 3
DEFAULT_RATE = 150
SEEDS = click.IntRange(0, 2**53)

report_option = click.option(
    "--report",
    "page",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    default="chaos-report.html",
    help="Where to write the page.",
)


@click.group(cls=Group)
def chaos() -> None:
    """Check the guarantees under faults. A violation exits 1, and so does an inconclusive run."""


@chaos.command("list")
def list_scenarios() -> None:
    """Name the scenarios that `chaos run` takes."""
    rows = [
        {"name": name, "seamless": s.seamless, "about": s.about} for name, s in SCENARIOS.items()
    ]
    rows.append({"name": MIXED, "seamless": False, "about": ABOUT_MIXED})
    own = {name: f"{each.about}, with --supervisor" for name, each in WITH_A_SUPERVISOR.items()}
    for name, about in (WITH_AGENTS | own).items():
        rows.append({"name": name, "seamless": False, "about": about})
    if output.wants_json():
        output.print_json(rows)
    else:
        shown = ({**row, "seamless": "yes" if row["seamless"] else None} for row in rows)
        output.print_table(["name", "seamless", "about"], shown)


@chaos.command()
@click.option(
    "--seeds", type=click.IntRange(1, 10**7), help="How many.  [default: 100, or 1 with --seed]"
)
@click.option("--seed", type=SEEDS, help="The first.  [default: 0]")
@click.option("--jobs", type=click.IntRange(1, 256), help="Processes.  [default: one for each CPU]")
@report_option
def simulate(seeds: int | None, seed: int | None, jobs: int | None, page: Path) -> int:
    """Run the real worker, SDKs and fence on a virtual clock and network.

    It needs no server. The page shows the first seed that fails, or else the first seed.
    """
    _require_folder(page)
    chosen = range(seed or 0, (seed or 0) + (seeds or (100 if seed is None else 1)))
    total, failed = Report(), []
    with output.progress("Simulating", len(chosen)) as update:
        for one, report in zip(chosen, reports(chosen, jobs or os.cpu_count() or 1), strict=True):
            total.add(report)
            update(total.runs.total())
            if report.violations:
                failed.append(one)
                output.note(f"Seed {one} fails: {report.findings[0]['repeat']}")
    shown = failed[0] if failed else chosen[0]
    title = f"Simulation of seed {shown}"
    if len(chosen) > 1:
        title = f"Simulation of seeds {chosen[0]} to {chosen[-1]}, showing seed {shown}"
    return _write_report(total, title, simulation.simulate(shown)[0], page)


@chaos.command()
@click.option(
    "--scenario",
    type=click.Choice([*SCENARIOS, MIXED, *WITH_AGENTS, *WITH_A_SUPERVISOR]),
    default=MIXED,
    metavar="NAME",
    help="One from `chaos list`.",
)
@click.option(
    "--duration", type=Seconds(1, 6 * 3600), default=60, help="How long to inject faults."
)
@click.option("--seed", type=SEEDS, default=0, help="It chooses the faults and the commands.")
@click.option(
    "--lease",
    type=Seconds(SHORTEST_LEASE_S, MAX_LEASE_MS / 1000),
    default=DEFAULT_LEASE_MS / 1000,
    help="The other timings, and the faults' lengths, follow it.",
)
@click.option(
    "--rate",
    type=click.IntRange(1, 1000),
    default=DEFAULT_RATE,
    help="How many actions a second the clients attempt.",
)
@click.option(
    "--supervisor",
    metavar="COMMAND",
    help="Test this program, behind `replica sidecar`, in one pool with Python replicas.",
)
@report_option
def run(
    scenario: str,
    duration: float,
    seed: int,
    lease: float,
    rate: int,
    supervisor: str | None,
    page: Path,
) -> int:
    """Inject faults into real processes on a real Kafka and Redis, under a live workload.

    It starts servers of its own on loopback, and never touches a configured deployment.
    """

    def print_fault(fault: Fault) -> None:
        lasted = f"{fault.kind} of {fault.target} for {fault.ended - fault.began:.1f} s"
        output.note(f"{lasted}: {fault.proof or 'it affected nothing, so it does not count'}")

    async def work() -> History:
        with closing(servers_for(scenario, folder / "servers")) as servers:
            output.note("Starting Kafka, Redis, two workers and the replicas...")
            await servers.start()
            timing = {"lease_ms": round(lease * 1000)}
            return await kind(servers, folder, scenario, seed, rate).run(
                duration, timing, print_fault
            )

    _require_folder(page)
    kind = _kind_of_run(scenario, supervisor)
    folder, keep_folder = Path(tempfile.mkdtemp(prefix="coordinator-chaos-")), True
    options = f"--scenario {scenario} --duration {duration:g} --seed {seed} --lease {lease:g}"
    options += f" --rate {rate}" + (
        f" --supervisor {shlex.quote(supervisor)}" if supervisor else ""
    )
    try:
        history = run_async(work())
        report = Report.of(history, f"coordinator chaos run {options}")
        keep_folder = bool(report.violations)
    except click.Abort:
        keep_folder = False
        raise
    finally:
        if keep_folder:
            output.note(f"The servers' data and every process's log are in {folder}")
        else:
            shutil.rmtree(folder)
    title = f"Chaos run: {scenario}, {duration:g} s, seed {seed}"
    return _write_report(report, title, history, page)


def _kind_of_run(scenario: str, supervisor: str | None) -> Callable[..., RealRun]:
    if supervisor is not None:
        require_sidecar_extra()
        if scenario in WITH_AGENTS:
            raise InvalidInput(f"--supervisor: {scenario} runs the proxy's own supervisors")
        return partial(SupervisorRun, _command(supervisor))
    if scenario in WITH_A_SUPERVISOR:
        raise InvalidInput(f"--scenario {scenario} needs --supervisor")
    if scenario not in WITH_AGENTS:
        return FaultRun
    require_proxy_extra()
    from coordinator.chaos.real.agent_runs import RUNS

    return RUNS[scenario]


def _command(text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InvalidInput(f"--supervisor: {error}") from None
    if not (words and shutil.which(words[0])):
        raise InvalidInput(f"--supervisor: {printable(text)!r} does not start with a program")
    return words


def _require_folder(page: Path) -> None:
    if not (page.parent.is_dir() and os.access(page.parent, os.W_OK)):
        raise InvalidInput(f"--report: cannot write to {page.parent}")


def _write_report(report: Report, title: str, history: History, page: Path) -> int:
    page.write_text(render(report.page(title, history)), encoding="utf-8")
    if output.wants_json():
        output.print_json({**report.document(), "report": str(page.absolute())})
    else:
        _, columns, rows = report.times()
        output.print_table(columns, (dict(zip(columns, row, strict=True)) for row in rows))
        click.echo()
        for finding in report.findings:
            click.echo(printable(f"{TITLES[finding['guarantee']]}: {finding['text']}"))
        for repeat in dict.fromkeys(finding["repeat"] for finding in report.findings):
            click.echo(f"Repeat it with: {repeat}")
        for why in report.lacking if report.verdict == "inconclusive" else ():
            click.echo(f"Too little happened: {why}")
        click.echo(f"{report.summary()} See {page}")
    return 0 if report.verdict == "passed" else 1
