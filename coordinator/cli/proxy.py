"""`coordinator runtime`, `supervisor` and `credentials`: the three processes of the proxy."""

import asyncio
import logging
import resource
import shlex
import signal
from collections.abc import Coroutine
from contextlib import nullcontext, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
import uvloop

from coordinator import Fence, InvalidInput, PublicKey, Verifier, run_replicas
from coordinator.cli import exit_status, output
from coordinator.cli.base import FILE, Command, Decorator, Group, Seconds
from coordinator.cli.execution import load_config, timeout_option
from coordinator.cli.replica import joined_replica, replica_options
from coordinator.config import ApiSettings, read_key
from coordinator.protocol.codec import checked
from coordinator.protocol.values import AboutSandbox

log = logging.getLogger("coordinator.proxy")
key_option = click.option("--key", "key_file", type=FILE, required=True, help="Its private key.")


def require_proxy_extra() -> None:
    if missing := [name for name in ("h2", "wsproto") if not find_spec(name)]:
        raise InvalidInput(f"this needs {missing[0]}: pip install 'sandbox-coordinator[proxy]'")


def _address(_context: object, option: click.Parameter, text: str | None) -> Any:
    from coordinator.proxy.policy.hosts import Destination

    if text is None:
        return None
    try:
        return Destination.parse(checked(ApiSettings, listen=text).listen)
    except ValueError:
        raise click.BadParameter("must be PORT or HOST:PORT.") from None


def _argv(_context: object, _option: object, text: str | None) -> list[str]:
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _address_option(name: str, default: str | None, text: str) -> Decorator:
    return click.option(name, default=default, metavar="[HOST:]PORT", callback=_address, help=text)


def _hook_option(event: str, text: str) -> Decorator:
    return click.option(f"--on-{event}", event, metavar="COMMAND", callback=_argv, help=text)


def _serve(work: Coroutine[Any, Any, None], is_child: bool = False) -> None:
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
    with suppress(ValueError, OSError):  # each connection takes a file, and 1,024 is the default
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    uvloop.run(until_stopped())
    if not is_child:
        output.done()


@click.command(cls=Command)
@click.argument("sandbox")
@key_option
@click.option("--generation", default="1", help="As it was admitted.")
@click.option("--workspace", help="[default: the configuration's, or default]")
@click.option("--root", "roots", multiple=True, metavar="KEY", help="In place of a configuration.")
@click.option("--cell", default="default", help="With --root.")
@_address_option("--listen", "127.0.0.1:7443", "Where its owner dials it.")
@_address_option("--proxy", "127.0.0.1:3128", "The agent's HTTP_PROXY and HTTPS_PROXY.")
@click.option("--epoch-file", type=FILE, help="Keeps the highest epoch across restarts.")
@click.option("--svid", "svid_file", type=FILE, help="Holds the sandbox's current JWT-SVID.")
@_hook_option("freeze", "Run when the owner is lost.")
@_hook_option("thaw", "Run when an owner is active.")
@_hook_option("end", "Run before it exits because the run has ended.")
@click.option(
    "--silence",
    "silence_s",
    type=Seconds(0.5, 3600),
    default=10.0,
    help="Freeze when the owner has been silent for this long.",
)
@click.option(
    "--hold",
    "hold_s",
    type=Seconds(0, 600),
    default=20.0,
    help="With no owner, hold a new connection this long before it gets a 503.",
)
@click.option(
    "--expose",
    "exposed",
    type=click.IntRange(1, 65_535),
    multiple=True,
    metavar="PORT",
    help="Let its authority reach this port on loopback. May be repeated.",
)
@click.option(
    "--recovery-window",
    "window_s",
    type=Seconds(1, 86_400),
    help="End the run after this long without an owner.  [default: wait without a limit]",
)
def runtime(
    sandbox: str,
    key_file: Path,
    generation: str,
    workspace: str | None,
    roots: tuple[str, ...],
    cell: str,
    epoch_file: Path | None,
    **given: Any,
) -> None:
    """Run a sandbox's sidecar: its fence, and its agent's proxy.

    SIGUSR1 suspends it before its memory is saved, and SIGUSR2 restores it afterwards. It exits 1
    when a hook fails, or when a --recovery-window passes without an owner.
    """
    require_proxy_extra()
    from coordinator.proxy.runtime.hooks import Hooks
    from coordinator.proxy.runtime.sidecar import Runtime, RuntimeOptions

    trusted, key = tuple(map(PublicKey.parse, roots)), read_key(key_file, "the runtime's key")
    if not trusted:
        config = load_config()
        trusted, cell, workspace = config.roots, config.cell, workspace or config.workspace
    workspace = checked(AboutSandbox, workspace=workspace or "default", sandbox=sandbox).workspace
    run = {"cell": cell, "workspace": workspace, "sandbox": sandbox, "generation": generation}
    fence = Fence(key, root=trusted, epoch_file=epoch_file, clock=None, **run)
    options = RuntimeOptions(hooks=Hooks(*map(given.pop, ("freeze", "thaw", "end"))), **given)

    async def serve() -> None:
        sidecar, loop = Runtime(fence, key, options), asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGUSR1, sidecar.suspend)
        loop.add_signal_handler(signal.SIGUSR2, sidecar.restore)
        where = "listening on %s, with the agent's proxy on %s", options.listen, options.proxy
        await sidecar.serve(partial(log.info, *where))

    _serve(serve())


@click.command(cls=Command)
@click.option("--settings", "file", type=FILE, required=True, help="Its supervisor.yaml.")
@click.option(
    "--processes",
    type=click.IntRange(1, 256),
    default=1,
    help="Use this many cores. Each process is a replica of its own, with the same --capacity.",
)
@_address_option("--listen", None, "Where the API dials it, to reach ports in its sandboxes.")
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
    from coordinator.proxy.policy.hosts import as_ip
    from coordinator.proxy.supervisor.dialer import Dialer
    from coordinator.proxy.supervisor.settings import Settings
    from coordinator.proxy.supervisor.supervisor import Supervisor
    from coordinator.transport.connection import server_addresses

    config, settings = load_config(), Settings.read(file)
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
        proxy = Supervisor(settings, Dialer(settings, partial(server_addresses, config)))
        inbound = listen and proxy.listening(listen._replace(port=listen.port + number))
        async with (
            proxy.running(),
            inbound or nullcontext(),
            joined_replica(own, "supervisor", **about) as joined,
        ):
            await proxy.serve(joined)

    def run_child(number: int) -> int:
        return exit_status(lambda: _serve(serve(number), is_child=True))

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
@_address_option("--listen", "127.0.0.1:8443", "Where supervisors dial it.")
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

    _serve(serve())
