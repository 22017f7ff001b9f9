"""Run the operator's commands when the sandbox freezes, thaws and ends."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from coordinator import CoordinatorError

HOOK_S = 10.0


class RunEnded(CoordinatorError):
    """The sandbox must not go on."""


@dataclass(frozen=True)
class Hooks:
    freeze: Sequence[str] = ()
    thaw: Sequence[str] = ()
    end: Sequence[str] = ()

    async def run(self, name: str, epoch: int) -> None:
        """Run a hook. Raise `RunEnded` if it fails, since the agent's state is then unknown."""
        if not (command := getattr(self, name)):
            return
        environment = {**os.environ, "SANDBOX_EVENT": name, "SANDBOX_EPOCH": str(epoch)}
        try:
            child = await asyncio.create_subprocess_exec(
                *command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,
                start_new_session=True,
            )
        except OSError as error:
            raise RunEnded(f"the {name} hook cannot start: {error.strerror}") from None
        try:
            async with asyncio.timeout(HOOK_S):
                await child.wait()
        except TimeoutError:
            raise RunEnded(f"the {name} hook took over {HOOK_S:g} s") from None
        finally:
            if child.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
        if child.returncode:
            raise RunEnded(f"the {name} hook exited with {child.returncode}")
