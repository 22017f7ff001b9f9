"""`coordinator demo`."""

import shutil
import textwrap
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import click

from coordinator.cli import output
from coordinator.cli.base import Command
from coordinator.cli.execution import run_async
from coordinator.cli.proxy import require_proxy_extra
from coordinator.errors import CoordinatorError

S = TypeVar("S")


@click.command(cls=Command)
@click.option("--proxy", is_flag=True, help="Watch the shared egress proxy govern curl instead.")
@click.option("--confined", is_flag=True, help="Watch `coordinator run` confine an agent instead.")
def demo(proxy: bool, confined: bool) -> int:
    """Watch ownership survive a kill and a pause.

    Starts a real Kafka, a real Redis, a worker and three replicas on loopback, checks each step of
    the story, and removes everything afterwards. The first run fetches the servers.
    """
    began = time.monotonic()
    results: list[dict[str, Any]] = []
    if proxy and confined:
        raise click.UsageError("give --proxy or --confined, and not both.")
    if confined:
        require_proxy_extra()
        from coordinator.dev.demo.confined import steps as agent

        code = run_async(_run_steps(agent.set_up(), agent.STEPS, results, output.wants_json()))
    elif proxy:
        require_proxy_extra()
        from coordinator.dev.demo.proxy import steps

        code = run_async(_run_steps(steps.set_up(), steps.STEPS, results, output.wants_json()))
    else:
        from coordinator.dev.demo.cell import demo_cell
        from coordinator.dev.demo.steps import STEPS

        code = run_async(_run_steps(demo_cell(), STEPS, results, output.wants_json()))
    seconds = round(time.monotonic() - began, 1)
    if output.wants_json():
        output.print_json({"ok": code == 0, "seconds": seconds, "scenes": results})
    elif code == 0:
        click.echo(f"\nAll {len(results)} steps held, in {seconds} s.")
    return code


async def _run_steps(
    environment: AbstractAsyncContextManager[S],
    steps: Mapping[str, Callable[[S], Awaitable[str]]],
    results: list[dict[str, Any]],
    quiet: bool,
) -> int:
    output.note("Starting Kafka, Redis and a worker...")
    async with environment as stage:
        for name, step in steps.items():
            code = 0
            try:
                text = await step(stage)
            except CoordinatorError as error:
                text, code = str(error), output.exit_code(error)
            results.append({"name": name, "ok": code == 0, "text": text})
            if not quiet:
                _print_step(name, text, code == 0)
            if code:
                return code
    return 0


def _print_step(name: str, text: str, ok: bool) -> None:
    label = click.style("ok  " if ok else "FAIL", fg="green" if ok else "red", bold=True)
    indent = len("FAIL resume  ")
    width = max(min(shutil.get_terminal_size((100, 24)).columns, 100) - indent, 30)
    lines = [
        line
        for part in text.splitlines()
        for line in textwrap.wrap(part, width, break_on_hyphens=False)
    ]
    click.echo(f"{label} {name:<8}" + ("\n" + " " * indent).join(lines))
