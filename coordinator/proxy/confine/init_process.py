"""The runtime's side of the sandbox's first process."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from coordinator.proxy.runtime.hooks import RunEnded

SCRIPT = Path(__file__).with_name("init.py")
SETUP_S = 30.0
MAX_REPLY_BYTES = 8192


class InitProcess:
    def __init__(
        self, command: Sequence[str], variables: Mapping[str, str], on_terminal: bool
    ) -> None:
        """It needs the runtime's session only to share its terminal."""
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", SCRIPT, str(theirs.fileno()), *command],
                env=variables,
                pass_fds=[theirs.fileno()],
                start_new_session=not on_terminal,
                process_group=0 if on_terminal else None,
            )
        self.pid = self._process.pid

    @property
    def has_exited(self) -> bool:
        """It is not reaped before `close`, so its id stays its own."""
        found = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return found is not None

    async def confine(self, setup: Mapping[str, Any], ruleset: int | None) -> int:
        """Return the filter's listener, or raise `RunEnded` with the cause."""
        self.send(setup, [] if ruleset is None else [ruleset])
        async with asyncio.timeout(SETUP_S):
            reply, descriptors = await self._receive()
        if not descriptors:
            raise RunEnded(f"the agent was not started, because {reply['failed']}")
        os.set_inheritable(descriptors[0], False)
        return descriptors[0]

    def send(self, message: Mapping[str, Any], descriptors: Sequence[int] = ()) -> None:
        socket.send_fds(self._socket, [json.dumps(message).encode()], descriptors)

    async def exit_status(self) -> int:
        """Wait for the agent to exit, and return its status as a shell gives it."""
        code = int((await self._receive())[0]["exited"])
        return code if code >= 0 else 128 - code

    def close(self) -> None:
        self._socket.close()
        self._process.kill()
        self._process.wait()

    async def _receive(self) -> tuple[dict[str, Any], list[int]]:
        loop, readable, data = asyncio.get_running_loop(), asyncio.Event(), b""
        loop.add_reader(self._socket.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self._socket.fileno())
        with suppress(ConnectionError):
            data, descriptors, _, _ = socket.recv_fds(self._socket, MAX_REPLY_BYTES, 1)
        if not data:
            raise RunEnded("the sandbox's first process has died")
        return json.loads(data), descriptors
