"""`coordinator api` and `coordinator token`."""

import logging
import time

import click

from coordinator.api.server import serve
from coordinator.api.service import ApiService
from coordinator.cli import output
from coordinator.cli.base import Command, Seconds
from coordinator.cli.execution import load_config, run_async, stop_signal, timeout_option
from coordinator.config import ApiSettings, Config, KeyName
from coordinator.protocol import tokens
from coordinator.protocol.claims import Bearer
from coordinator.protocol.codec import checked
from coordinator.telemetry.export import observed
from coordinator.transport.connection import connect

log = logging.getLogger("coordinator.api")


@click.command(cls=Command)
@click.option("--listen", metavar="[HOST:]PORT", help="[default: api.listen, or 127.0.0.1:8420]")
@timeout_option
def api(listen: str | None, timeout: float) -> None:
    """Serve the HTTP API and the operator's page.

    Before it leaves loopback, give it api.cert_file and api.key_file, or a TLS proxy.
    """
    config = load_config()
    settings = checked(ApiSettings, **dict(config.api) | ({"listen": listen} if listen else {}))
    logging.getLogger("coordinator").setLevel(logging.INFO)
    run_async(_serve(config, settings, timeout))
    output.done()


async def _serve(config: Config, settings: ApiSettings, timeout: float) -> None:
    stop, key = stop_signal(), config.key("api")
    async with observed(config.telemetry, "api") as checks, connect(config) as connection:
        service = ApiService(connection, key, timeout)
        checks["log"] = lambda: service.follower.following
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
