"""Run the command of a connection to a sandbox's SSH server, on this process's standard streams."""

import asyncio
import os
import shutil
import signal
import socket
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import asyncssh

from coordinator.proxy.stdio import CHUNK_BYTES, standard_input, write_to
from coordinator.proxy.wire.sockets import SocketStream
from coordinator.proxy.wire.streams import Stream, both, relay
from coordinator.tasks import background

KEEPALIVE_S = 60
"""Or the owner would cut a command that is long silent."""


async def run_command(connection: Stream, with_terminal: bool) -> int:
    """Return the command's exit status, or raise `ConnectionError`."""
    ours, theirs = socket.socketpair()
    _, local = await asyncio.get_running_loop().connect_accepted_socket(SocketStream, ours)
    # The owner's key and the runtime's have been checked, so SSH has nobody left to authenticate.
    client = asyncssh.connect(
        sock=theirs,
        host="sandbox",
        username="sandbox",
        known_hosts=None,
        client_keys=None,
        agent_path=None,
        gss_host=None,
        config=None,
        keepalive_interval=KEEPALIVE_S,
    )
    try:
        with local:
            async with background(relay(local, connection)), client as ssh:
                return await _run(ssh, with_terminal)
    except asyncssh.Error as error:
        raise ConnectionError(error.reason) from None


async def _run(ssh: asyncssh.SSHClientConnection, with_terminal: bool) -> int:
    kind = os.environ.get("TERM", "xterm") if with_terminal else None
    process: asyncssh.SSHClientProcess[bytes] = await ssh.create_process(
        term_type=kind, term_size=shutil.get_terminal_size(), encoding=None
    )

    async def upload() -> None:
        with suppress(OSError):  # the command has closed its input
            async for data in standard_input():
                process.stdin.write(data)
                await process.stdin.drain()
            process.stdin.write_eof()

    async def download(source: asyncssh.SSHReader[bytes], descriptor: int) -> None:
        while data := await source.read(CHUNK_BYTES):
            await write_to(descriptor, data)

    if with_terminal:
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGWINCH, lambda: process.change_terminal_size(*shutil.get_terminal_size())
        )
    with _raw_terminal() if with_terminal and os.isatty(0) else nullcontext():
        async with background(upload()):
            await both(download(process.stdout, 1), download(process.stderr, 2))
            await process.wait_closed()
    if process.exit_status is None:
        raise ConnectionError("the command's status never came")
    return process.exit_status


@contextmanager
def _raw_terminal() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)
