"""`coordinator supervisor` and `credentials`: the proxy's two shared services."""

import asyncio
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from coordinator import InvalidInput, Verifier, run_replicas
from coordinator.cli import exit_status, output
from coordinator.cli.base import FILE, Command, Group
from coordinator.cli.execution import load_config, timeout_option
from coordinator.cli.replica import joined_replica, replica_options
from coordinator.cli.servers import address_option, key_option, log, serve_until_stopped
from coordinator.key_files import read_key


def require_proxy_extra() -> None:
    if missing := [name for name in ("h2", "wsproto", "asyncssh") if not find_spec(name)]:
        raise InvalidInput(f"this needs {missing[0]}: pip install 'sandbox-coordinator[proxy]'")


@click.command(cls=Command)
@click.option("--settings", "file", type=FILE, required=True, help="Its supervisor.yaml.")
@click.option("--credentials-key", metavar="KEY", help="In place of the settings' credentials.key.")
@click.option(
    "--processes",
    type=click.IntRange(1, 256),
    default=1,
    help="Use this many cores. Each process is a replica of its own, with the same --capacity.",
)
@address_option(
    "--listen", None, "Where the API and authorities dial it, to reach into its sandboxes."
)
@replica_options
def supervisor(
    file: Path, processes: int, listen: Any, name: str, address: str | None, **options: Any
) -> int:
    """Run a replica of the shared egress proxy.

    Each replica is a child process. If one is killed, its sessions move at once and another starts.
    SIGTERM or Ctrl-C hands the sessions over. Its pool must require receipts.
    """
    require_proxy_extra()
    import coordinator.telemetry.export  # noqa: F401  # so that a new child need not import it
    from coordinator.ops.requests.writer import RequestWriter
    from coordinator.proxy.policy.hosts import as_ip
    from coordinator.proxy.supervisor.dialer import Dialer
    from coordinator.proxy.supervisor.settings import Settings
    from coordinator.proxy.supervisor.supervisor import Supervisor
    from coordinator.transport.connection import connect, server_addresses

    config, settings = load_config(), Settings.read(file, options.pop("credentials_key"))
    if output.wants_json() and settings.decision_log is None:
        raise InvalidInput("with --json, set decision_log, or the decisions go to standard output")

    if processes > 1 and options["sandbox"] is not None:
        raise InvalidInput("--processes: a replica for one --sandbox is one process")

    if listen and not address and (ip := as_ip(listen.host)) and ip.is_unspecified:
        raise InvalidInput(f"--listen {listen} needs the --address at which it can be reached")
    advertised = address or (listen and str(listen))

    async def serve(number: int) -> None:
        about = {"name": name if processes == 1 else f"{name}-{number + 1}", **options}
        about["address"] = _later_port(advertised, number) if listen else address
        probes = {"listen": _later_port(config.telemetry.listen, number)}
        own = config.model_copy(update={"telemetry": config.telemetry.model_copy(update=probes)})
        async with connect(config) as connection:
            records = RequestWriter(connection)
            dialer = Dialer(settings, partial(server_addresses, config))
            proxy = Supervisor(settings, dialer, records)
            inbound = listen and proxy.listening(listen._replace(port=listen.port + number))
            async with (
                proxy.running(),
                records.running(),
                inbound or nullcontext(),
                joined_replica(own, "supervisor", **about) as joined,
            ):
                await proxy.serve(joined)

    def run_child(number: int) -> int:
        return exit_status(lambda: serve_until_stopped(serve(number), is_child=True))

    if not (status := run_replicas(run_child, config, processes=processes)):
        output.done()
    return status


def _later_port(address: str | None, number: int) -> str | None:
    """Give each process the next port."""
    host, _, port = (address or "").rpartition(":")
    return f"{host}:{int(port) + number}" if port.isdecimal() else address


@click.group(cls=Group)
def credentials() -> None:
    """Give each sandbox's owner its secrets and intermediate CA."""


@credentials.command("serve")
@key_option
@click.option("--providers", type=FILE, required=True, help="Its credentials.yaml.")
@click.option(
    "--ca", type=Path, required=True, metavar="DIR", help="Made by `coordinator ca init`."
)
@address_option("--listen", "127.0.0.1:8443", "Where supervisors dial it.")
@timeout_option
def serve_credentials(
    key_file: Path, providers: Path, ca: Path, listen: Any, timeout: float
) -> None:
    """Run the credential service. It follows the cell's log, and holds no key of the cell's."""
    require_proxy_extra()
    from coordinator.proxy.credentials.service import CredentialService
    from coordinator.telemetry.export import observed

    config, key = load_config(), read_key(key_file, "the service's key")

    async def serve() -> None:
        async with (
            observed(config.telemetry, "credentials") as checks,
            Verifier.connect(config, timeout=timeout) as verifier,
            CredentialService(verifier, key, providers, ca).listening(listen),
        ):
            checks["log"] = lambda: verifier.ready
            log.info("listening on %s as %s", listen, key.public)
            await asyncio.Event().wait()

    serve_until_stopped(serve())
