"""`coordinator controller` and `coordinator bootstrap`, which run in Kubernetes."""

import logging
import os
import ssl
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import click
import msgspec

from coordinator.cli import output
from coordinator.cli.base import FILE, Command
from coordinator.cli.execution import load_config, run_async, timeout_option
from coordinator.cli.proxy import require_proxy_extra
from coordinator.cli.servers import address_option, serve_until_stopped
from coordinator.config import CONFIG_VARIABLE, TlsFiles
from coordinator.documents import Document
from coordinator.errors import InvalidInput, Unavailable
from coordinator.files import read_text
from coordinator.sdk.authority import Authority
from coordinator.telemetry.export import observed
from coordinator.transport.connection import connect
from coordinator.transport.security import present

MAX_PLAN_BYTES = 1024 * 1024
_Resources = dict[Literal["requests", "limits"], dict[str, str | int | float]]

kubeconfig_option = click.option(
    "--kubeconfig", type=FILE, help="Outside a cluster.  [default: its pod's account]"
)


def _require_extra() -> None:
    if not find_spec("kubernetes_asyncio"):
        raise InvalidInput("this needs an extra: pip install 'sandbox-coordinator[kubernetes]'")
    require_proxy_extra()


@click.command(cls=Command)
@kubeconfig_option
@address_option("--listen", "127.0.0.1:9443", "Where the API server calls its webhook.")
@click.option("--cert-file", type=FILE, required=True, help="The webhook's certificate.")
@click.option("--key-file", type=FILE, required=True, help="That certificate's key.")
@click.option("--image", required=True, help="Of the sidecar runtime.")
@click.option("--bundle-image", required=True, help="Of the side-loaded `coordinator run`.")
@click.option(
    "--pull-policy",
    type=click.Choice(["IfNotPresent", "Always", "Never"]),
    default="IfNotPresent",
    help="For those images.",
)
@click.option(
    "--pull-secret",
    "pull_secrets",
    multiple=True,
    help="A Secret in each governed namespace, for those images. May be repeated.",
)
@click.option("--sidecar-resources", default="{}", help="Its requests and limits, as JSON.")
@click.option(
    "--peer-namespace",
    "peers",
    multiple=True,
    required=True,
    help="Supervisors and controllers in it may dial runtimes. May be repeated.",
)
@click.option("--spiffe-audience", help="Have each runtime fetch a JWT-SVID for this audience.")
@click.option("--spiffe-driver", default="csi.spiffe.io", help="Mounts the Workload API's socket.")
@click.option("--spiffe-socket", default="spire-agent.sock", help="Its name in that volume.")
@timeout_option
def controller(kubeconfig: Path | None, listen: Any, timeout: float, **given: Any) -> None:
    """Govern the Sandbox objects of kubernetes-sigs/agent-sandbox.

    It uses the authority key, and deletes every workspace of that authority's whose namespace this
    cluster does not have. So give each cluster an authority of its own.
    """
    _require_extra()
    from coordinator.controller.api_server import ApiServer
    from coordinator.controller.cell import ACTOR, Cell
    from coordinator.controller.cluster import Cluster
    from coordinator.controller.controller import Controller
    from coordinator.controller.injection import RuntimeSettings, Spiffe

    config, tls = load_config(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    present(tls, TlsFiles(cert_file=given["cert_file"], key_file=given["key_file"]), "the webhook")
    config = config.model_copy(update={"cells": {config.cell: config.cells[config.cell]}})
    spiffe = Spiffe(*(given[f"spiffe_{name}"] for name in ("audience", "driver", "socket")))
    images, roots = (given["image"], given["bundle_image"]), [*map(str, config.roots)]
    try:
        resources = msgspec.json.decode(given["sidecar_resources"], type=_Resources)
    except msgspec.DecodeError as error:
        raise InvalidInput(f"--sidecar-resources: {error}") from None
    pulling = given["pull_policy"], given["pull_secrets"]
    settings = RuntimeSettings(
        *images, config.cell, roots, spiffe, *pulling, dict(resources.items())
    )

    async def serve() -> None:
        async with (
            observed(config.telemetry, "controller") as checks,
            ApiServer.connect(kubeconfig) as api,
            connect(config) as connection,
            Authority.connect(config, timeout=timeout, actor=ACTOR) as authority,
        ):
            cell = Cell(connection, authority, config.key("authority"), timeout)
            await Controller(Cluster(api), cell, settings, given["peers"]).run(listen, tls, checks)

    serve_until_stopped(serve())


@click.command(cls=Command)
@kubeconfig_option
@click.option("--plan", "file", type=FILE, required=True, help="Written by the chart.")
@timeout_option
def bootstrap(kubeconfig: Path | None, file: Path, timeout: float) -> None:
    """Make a Helm release's keys, topics and first declaration.

    The chart runs it when `bootstrap.enabled` is true. Running it again keeps whatever is there.
    """
    _require_extra()
    from coordinator.controller import bootstrap as steps
    from coordinator.controller.api_server import ApiError, ApiServer

    plan = Document(str(file), read_text(file, MAX_PLAN_BYTES, "the plan")).read(steps.Plan)
    given = click.get_current_context().meta.get("coordinator.--config")
    if not (config := given or os.environ.get(CONFIG_VARIABLE)):
        raise InvalidInput(f"no configuration: pass --config or set {CONFIG_VARIABLE}")

    async def run() -> None:
        async with ApiServer.connect(kubeconfig) as api:
            await steps.bootstrap(api, plan, Path(config), timeout)

    logging.getLogger("coordinator").setLevel(logging.INFO)
    try:
        run_async(run())
    except ApiError as error:
        raise Unavailable("kubernetes", str(error)) from None
    output.done()
