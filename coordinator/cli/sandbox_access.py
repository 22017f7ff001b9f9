"""`coordinator sandbox exec`, `forward` and `ssh-proxy`, which go in through the owner."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

import click

from coordinator import Authority, CoordinatorError, InvalidInput, Phase, Reason, Refused
from coordinator.cli import output
from coordinator.cli.base import Command, attribution_options, combine
from coordinator.cli.execution import attribution, load_config, run_async
from coordinator.cli.sandbox_queries import id_argument, scope
from coordinator.protocol.codec import printable

if TYPE_CHECKING:
    from coordinator.proxy.inbound_client import InboundConnection

MAX_COMMAND_BYTES = 64 * 1024
MAX_FORWARDED = 256
INSPECT_EVERY_S = 0.1
_PASSING = ("no_route", "no_answer", Reason.RATE_LIMITED, Reason.POLICY_REJECTED)
"""After these refusals, a later connection may still succeed."""

access = combine(id_argument, scope, attribution_options)
Open = Callable[..., Awaitable["InboundConnection"]]


@asynccontextmanager
async def _way_in(sandbox_id: str, workspace: str | None, timeout: float) -> AsyncIterator[Open]:
    """Yield a function that opens a connection. It acts on signed statuses alone."""
    from coordinator.proxy.inbound_client import InboundConnection, Owner
    from coordinator.proxy.wire.messages import Connect

    config = load_config()
    workspace, key = workspace or config.workspace, config.key("authority")

    async def find_owner(wakes: bool) -> Owner | str:
        status = await authority.inspect(sandbox_id, workspace=workspace)
        if status.phase is Phase.DELETED:
            raise Refused(Reason.SANDBOX_DELETED, "it has been deleted")
        if status.phase is Phase.STOPPED:
            raise Refused(Reason.GENERATION_RETIRED, f"it has stopped ({status.reason})")
        if status.rejected:
            raise Refused(Reason.POLICY_REJECTED, status.message or "")
        if status.phase is Phase.ACTIVE and status.owner_id:
            return Owner(status.owner_id, status.owner_address, status.epoch)
        if status.phase is Phase.SUSPENDED and wakes:
            reason = (
                attribution().get("reason") or f"sandbox {click.get_current_context().info_name}"
            )
            await authority.resume(sandbox_id, workspace=workspace, reason=reason)
        await asyncio.sleep(INSPECT_EVERY_S)
        return f"it is {status.phase} ({status.reason})"

    async def open_connection(**wanted: Any) -> InboundConnection:
        connect = Connect(workspace=workspace, sandbox=sandbox_id, epoch=0, **wanted)
        is_new = True  # one that is already open must not undo a suspend
        await (connection := InboundConnection(key, connect, lambda: find_owner(is_new))).open()
        is_new = False
        return connection

    try:
        async with Authority.connect(config, timeout=timeout, **attribution()) as authority:
            await find_owner(wakes=False)  # so that one which has ended is named at once
            yield open_connection
    except BrokenPipeError:  # of standard output
        raise
    except ConnectionError as error:
        if isinstance(error.__cause__, CoordinatorError):
            raise error.__cause__ from None
        raise Refused("no_answer", f"the connection was lost: {error}") from None


@click.command("exec", cls=Command)
@access
@click.option("--tty", "-t", is_flag=True, help="Give it a terminal.")
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
def execute(command: tuple[str, ...], tty: bool, **target: Any) -> int:
    """Run a command in a sandbox, confined as its agent is, and exit with its status.

    It wakes a suspended sandbox. The sandbox must have been started with `coordinator run`.
    """
    from coordinator.cli.proxy import require_proxy_extra

    require_proxy_extra()
    from coordinator.proxy.shell_client import run_command

    if output.wants_json():
        raise InvalidInput("--json: the output is the command's own")
    if len(json.dumps(command)) > MAX_COMMAND_BYTES or not _is_text(command):
        raise InvalidInput(f"COMMAND must be UTF-8, of at most {MAX_COMMAND_BYTES} bytes")

    async def run() -> int:
        async with _way_in(**target) as open_connection:
            with await open_connection(service="ssh", command=command) as connection:
                return await run_command(connection, tty)

    return run_async(run())


def _is_text(words: tuple[str, ...]) -> bool:
    return all(each.encode(errors="replace").decode() == each for each in words)


@click.command("ssh-proxy", cls=Command)
@access
def ssh_proxy(**target: Any) -> None:
    """Connect standard input and output to an SSH server in a sandbox, as a ProxyCommand.

    For example: ssh -o ProxyCommand='coordinator sandbox ssh-proxy %h' box
    """
    from coordinator.proxy.stdio import relay_stdio

    async def run() -> None:
        async with _way_in(**target) as open_connection:
            with await open_connection(service="ssh") as connection:
                await relay_stdio(connection)

    with suppress(click.Abort):  # ssh ends its proxy with SIGHUP
        run_async(run())


@click.command(cls=Command)
@access
@click.argument("ports", metavar="[HOST:]LOCAL:REMOTE")
def forward(ports: str, **target: Any) -> None:
    """Pass each connection to a local port on to a port in a sandbox, until it is stopped.

    Each connection wakes a suspended sandbox. It exits 1 when it finds that the sandbox has ended.
    """
    from coordinator.cli.servers import log, parse_address, serve_until_stopped
    from coordinator.proxy.wire.sockets import listening
    from coordinator.proxy.wire.streams import Stream, relay

    near, _, far = ports.rpartition(":")
    if not (near and far.isdecimal()):
        raise click.BadParameter("must be LOCAL:REMOTE, such as 8000:80.", param_hint="the ports")
    local, port = parse_address(near), parse_address(far).port

    async def run() -> None:
        ended: asyncio.Queue[Refused] = asyncio.Queue()

        async def serve(client: Stream) -> None:
            try:
                with await open_connection(service="forward", port=port) as connection:
                    await relay(client, connection)
            except (CoordinatorError, OSError) as error:
                cause = error.__cause__ or error
                if isinstance(cause, Refused) and cause.reason not in _PASSING:
                    ended.put_nowait(cause)
                else:
                    log.warning("a connection failed: %s", printable(str(cause)))

        async with _way_in(**target) as open_connection, listening(local, serve, MAX_FORWARDED):
            log.info("forwarding %s to port %d", local, port)
            raise await ended.get()

    serve_until_stopped(run())
