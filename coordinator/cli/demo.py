"""`coordinator demo`."""

import shutil
import textwrap
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import click

from coordinator.cli.frame import Command, run
from coordinator.cli.output import exit_code, note, print_json, wants_json
from coordinator.cli.proxy import require_the_extra
from coordinator.errors import CoordinatorError

S = TypeVar("S")


@click.command(cls=Command)
@click.option("--proxy", is_flag=True, help="Watch the shared egress proxy govern curl instead.")
def demo(proxy: bool) -> int:
    """Watch ownership survive a kill and a pause.

    Starts a real Kafka, a real Redis, a worker and three replicas on loopback, checks each step of
    the story, and removes everything afterwards. The first run fetches the servers.
    """
    began = time.monotonic()
    scenes: list[dict[str, Any]] = []
    if proxy:
        require_the_extra()
        from coordinator.dev.demo.proxy import steps

        code = run(_tell(steps.set_up(), steps.STEPS, scenes, wants_json()))
    else:
        from coordinator.dev.demo.cell import demo_cell
        from coordinator.dev.demo.steps import STEPS

        code = run(_tell(demo_cell(), STEPS, scenes, wants_json()))
    seconds = round(time.monotonic() - began, 1)
    if wants_json():
        print_json({"ok": code == 0, "seconds": seconds, "scenes": scenes})
    elif code == 0:
        click.echo(f"\nAll {len(scenes)} steps held, in {seconds} s.")
    return code


async def _tell(
    setting: AbstractAsyncContextManager[S],
    script: Mapping[str, Callable[[S], Awaitable[str]]],
    scenes: list[dict[str, Any]],
    quiet: bool,
) -> int:
    note("Starting Kafka, Redis and a worker...")
    async with setting as stage:
        for name, scene in script.items():
            code = 0
            try:
                text = await scene(stage)
            except CoordinatorError as error:
                text, code = str(error), exit_code(error)
            scenes.append({"name": name, "ok": code == 0, "text": text})
            if not quiet:
                _print_scene(name, text, code == 0)
            if code:
                return code
    return 0


def _print_scene(name: str, text: str, ok: bool) -> None:
    verdict = click.style("ok  " if ok else "FAIL", fg="green" if ok else "red", bold=True)
    indent = len("FAIL resume  ")
    width = max(min(shutil.get_terminal_size((100, 24)).columns, 100) - indent, 30)
    lines = [
        line
        for part in text.splitlines()
        for line in textwrap.wrap(part, width, break_on_hyphens=False)
    ]
    click.echo(f"{verdict} {name:<8}" + ("\n" + " " * indent).join(lines))
