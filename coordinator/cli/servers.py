"""What the proxy's commands share. A sandbox's runtime loads it, so it imports little."""

import asyncio
import logging
import resource
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import click
import uvloop

from coordinator.addresses import without_needless_brackets
from coordinator.cli.base import FILE, Decorator
from coordinator.proxy.policy.hosts import Destination

log = logging.getLogger("coordinator.proxy")
key_option = click.option("--key", "key_file", type=FILE, required=True, help="Its private key.")


def parse_address(text: str) -> Destination:
    """A bare port is on loopback."""
    address = f"127.0.0.1:{text}" if text.isdecimal() else without_needless_brackets(text)
    try:
        return Destination.parse(address)
    except ValueError:
        raise click.BadParameter("must be PORT or HOST:PORT.") from None


def address_option(name: str, default: str | None, text: str) -> Decorator:
    def parse(_context: object, _option: object, given: str | None) -> Destination | None:
        return None if given is None else parse_address(given)

    return click.option(name, default=default, metavar="[HOST:]PORT", callback=parse, help=text)


def raise_file_limit() -> tuple[int, int]:
    """Return the old limits. Each connection takes a file, and 1,024 is the default."""
    _, most = before = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return before


def serve_until_stopped(work: Coroutine[Any, Any, object], is_child: bool = False) -> None:
    """Run a server until SIGTERM or Ctrl-C, which count as success."""

    async def until_stopped() -> None:
        task, stop = asyncio.create_task(work), asyncio.Event()

        def stop_once() -> None:
            if not (stop.is_set() and is_child):  # a child also gets what its parent passes on
                task.cancel()
            stop.set()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop_once)
        with suppress(asyncio.CancelledError):
            await task

    logging.getLogger("coordinator").setLevel(logging.INFO)
    raise_file_limit()
    uvloop.run(until_stopped())
    if not is_child:
        from coordinator.cli import output  # large, and needed only now

        output.done()
