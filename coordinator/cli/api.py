"""`coordinator api` and `coordinator token`."""

import logging
import time
from collections.abc import Collection

import click

from coordinator.api.server import serve
from coordinator.api.service import ApiService
from coordinator.cli import output
from coordinator.cli.base import Command, Seconds, cells_option
from coordinator.cli.execution import (
    load_config,
    require_cells,
    run_async,
    stop_signal,
    timeout_option,
)
from coordinator.config import ApiSettings, Config, KeyName
from coordinator.protocol import tokens
from coordinator.protocol.claims import Bearer
from coordinator.protocol.codec import checked
from coordinator.telemetry.export import observed
from coordinator.transport.connection import connect_cells

log = logging.getLogger("coordinator.api")


@click.command(cls=Command)
@click.option("--listen", metavar="[HOST:]PORT", help="[default: api.listen, or 127.0.0.1:8420]")
@cells_option
@timeout_option
def api(listen: str | None, cells: tuple[str, ...], timeout: float) -> None:
    """Serve the HTTP API and the operator's page.

    Before it leaves loopback, give it api.cert_file and api.key_file, or a TLS proxy.
    """
    config = load_config()
    require_cells(config, cells)
    settings = checked(ApiSettings, **dict(config.api) | ({"listen": listen} if listen else {}))
    logging.getLogger("coordinator").setLevel(logging.INFO)
    run_async(_serve(config, settings, cells or config.cells, timeout))
    output.done()


async def _serve(
    config: Config, settings: ApiSettings, cells: Collection[str], timeout: float
) -> None:
    stop, key = stop_signal(), config.key("api")
    async with (
        observed(config.telemetry, "api") as checks,
        connect_cells(config, cells) as connections,
    ):
        service = ApiService(connections, key, timeout)
        checks["log"] = lambda: service.home.follower.following
        await serve(service, settings, stop, lambda url: log.info("listening on %s", url))


@click.command(cls=Command)
@click.option("--operator", is_flag=True, help="Sign with the operator key: it reads everything.")
@click.option("--life", type=Seconds(1, 86_400), default=3600, help="How long it lasts.")
def token(operator: bool, life: float) -> None:
    """Print a bearer token for the HTTP API, signed with the authority key.

    For the page, make one with --operator, and give it as the password.
    """
    config = load_config()
    name: KeyName = "operator" if operator else "authority"
    claims = Bearer(cell=config.cell, exp=int(time.time() + life))
    signed = tokens.issue(config.key(name), claims)
    if output.wants_json():
        output.print_json({"token": signed, "expires": claims.exp})
    else:
        click.echo(signed)
