"""Serve one SSH connection inside the sandbox: commands, a shell, SFTP and forwarded ports.

The sandbox's first process runs it as a script, so it is confined as the agent is. Its caller has
been authorized by the owner, so it asks for no login. Descriptor 3 is the connection, and 4 and 5
may be a pseudo-terminal. Its arguments are the number of those, and any command that it must run
in place of the client's.
"""

import asyncio
import fcntl
import os
import signal
import socket
import struct
import sys
import termios
from contextlib import suppress
from pathlib import Path

import asyncssh

CHUNK_BYTES = 64 * 1024
OUTPUT_AFTER_EXIT_S = 1.0
"""A command's background children may keep its output open for ever."""
LOOPBACK = ("localhost", "127.0.0.1", "::1")

Session = asyncssh.SSHServerProcess[bytes]


class _Server(asyncssh.SSHServer):
    def __init__(self, forwards: bool) -> None:
        self._forwards = forwards

    def begin_auth(self, username: str) -> bool:
        return False

    def connection_requested(
        self, dest_host: str, dest_port: int, orig_host: str, orig_port: int
    ) -> bool:
        return self._forwards and dest_host in LOOPBACK


class _Files(asyncssh.SFTPServer):
    def exit(self) -> None:
        self.channel.exit(0)  # scp reports a failure unless it gets a status


class _Sessions:
    def __init__(self, command: list[str], terminals: list[tuple[int, int]]) -> None:
        self._command, self._terminals = command, terminals
        self.running: set[int] = set()

    async def serve(self, session: Session) -> None:
        shell = next(filter(os.path.exists, (os.environ.get("SHELL", ""), "/bin/bash")), "/bin/sh")
        command = self._command or ([shell, "-c", session.command] if session.command else [shell])
        try:
            status = await self._run(session, command)
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", error)
            session.stderr.write(f"Error: cannot run {command[0]!r}: {why}\r\n".encode())
            status = 127 if isinstance(error, FileNotFoundError) else 126
        session.exit(status if status >= 0 else 128 - status)

    async def _run(self, session: Session, command: list[str]) -> int:
        kind = session.term_type
        if kind is None:
            (read, to_input), (output, write), (errors, write_errors) = (
                os.pipe() for _ in range(3)
            )
            theirs, sources = (
                [read, write, write_errors],
                {output: session.stdout, errors: session.stderr},
            )
        else:
            master, slave = self._terminals.pop() if self._terminals else os.openpty()
            theirs, sources, to_input = [slave] * 3, {master: session.stdout}, os.dup(master)
            _resize(master, *session.term_size)
        try:
            child = await asyncio.create_subprocess_exec(
                *command,
                **dict(zip(("stdin", "stdout", "stderr"), theirs, strict=True)),  # type: ignore[arg-type]
                env=os.environ | ({} if kind is None else {"TERM": kind}),
                start_new_session=True,
                preexec_fn=None if kind is None else lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            )
        finally:
            for each in set(theirs):
                os.close(each)
        self.running.add(child.pid)
        exited = asyncio.ensure_future(child.wait())
        feeding = asyncio.create_task(_feed(session, to_input, child.pid))
        closed = asyncio.create_task(session.wait_closed())
        closed.add_done_callback(lambda _: None if exited.done() else hang_up(child.pid))
        await asyncio.gather(*(_copy(source, sink, exited) for source, sink in sources.items()))
        status = await exited
        self.running.discard(child.pid)
        feeding.cancel()
        return status


def hang_up(group: int) -> None:
    with suppress(OSError):
        os.killpg(group, signal.SIGHUP)


def _resize(terminal: int, width: int, height: int, *_: int) -> None:
    size = struct.pack("4H", min(height, 0xFFFF), min(width, 0xFFFF), 0, 0)
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, size)


async def _until_ready(
    descriptor: int, to_write: bool, exited: "asyncio.Future[int] | None"
) -> bool:
    """Return False if the command has exited, and its output has stayed empty since."""
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[int] = loop.create_future()
    (loop.add_writer if to_write else loop.add_reader)(
        descriptor, lambda: None if ready.done() else ready.set_result(0)
    )
    try:
        await asyncio.wait([ready, exited or ready], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([ready], timeout=OUTPUT_AFTER_EXIT_S)
        return ready.done()
    finally:
        (loop.remove_writer if to_write else loop.remove_reader)(descriptor)


async def _copy(
    source: int, sink: asyncssh.SSHWriter[bytes], exited: "asyncio.Future[int]"
) -> None:
    with suppress(OSError, asyncssh.Error):  # a terminal ends with EIO
        while await _until_ready(source, False, exited) and (data := os.read(source, CHUNK_BYTES)):
            sink.write(data)
            await sink.drain()
    os.close(source)


async def _feed(session: Session, sink: int, group: int) -> None:
    os.set_blocking(sink, False)
    try:
        with suppress(OSError, asyncssh.Error):
            while not session.stdin.at_eof():
                try:
                    data = await session.stdin.read(CHUNK_BYTES)
                except asyncssh.TerminalSizeChanged as size:
                    _resize(sink, size.width, size.height)
                except asyncssh.SignalReceived as received:
                    os.killpg(group, getattr(signal.Signals, f"SIG{received.signal}", 0))
                except asyncssh.BreakReceived:
                    pass
                else:
                    while data and await _until_ready(sink, True, None):
                        data = data[os.write(sink, data) :]
            if session.term_type is not None:
                os.write(sink, b"\x04")
    finally:
        os.close(sink)


async def main(descriptors: int, command: list[str]) -> None:
    sessions = _Sessions(command, [(4, 5)] if descriptors == 3 else [])
    connection = await asyncssh.run_server(
        socket.socket(fileno=3),
        server_factory=lambda: _Server(forwards=not command),
        server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
        process_factory=sessions.serve,
        sftp_factory=None if command else _Files,
        allow_scp=not command,
        encoding=None,
        line_editor=False,
        agent_forwarding=False,
        gss_host=None,
        config=None,
    )
    await connection.wait_closed()
    for group in sessions.running:
        hang_up(group)


if __name__ == "__main__":
    os.environ.setdefault(
        "USER", "sandbox"
    )  # asyncssh needs a name, and a pod's user may have none
    with Path(os.devnull).open("r+b") as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(nothing.fileno(), 1)
    with suppress(OSError, asyncssh.Error):
        asyncio.run(main(int(sys.argv[1]), sys.argv[2:]))
