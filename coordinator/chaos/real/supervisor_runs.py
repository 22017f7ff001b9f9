"""Put a user's own supervisor, behind sidecars, in one pool with Python replicas under faults."""

import asyncio
import shlex
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from random import Random
from typing import Any

from coordinator.chaos.checker.history import History
from coordinator.chaos.clients import Clients
from coordinator.chaos.real.fault_runs import FaultRun
from coordinator.chaos.real.line_runtime import LineRuntime
from coordinator.chaos.real.run import OnFault
from coordinator.chaos.real.scenarios import MIXED, PROGRAMS, REPLICAS, SIDECARS, WITH_A_SUPERVISOR
from coordinator.chaos.runtimes import RecordingRuntimes
from coordinator.chaos.tenants import POOL
from coordinator.config import CONFIG_VARIABLE
from coordinator.dev.local.processes import python, until
from coordinator.errors import InvalidInput, Unavailable

JOIN_S = 60
SHORTEST_GAP_S = 2.0
DECIDING = "pause-sidecar"
"""Only this fault shows whether a program stops by its own clock."""


class SupervisorRun(FaultRun):
    _replicas = (*REPLICAS[:2], *SIDECARS)

    def __init__(self, command: Sequence[str], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._command = command

    async def _start_replicas(
        self,
        exits: AsyncExitStack,
        clients: Clients,
        runtimes: RecordingRuntimes,
        enrolment_key: Path,
    ) -> None:
        await super()._start_replicas(exits, clients, runtimes, enrolment_key)
        lab, gap_s = self._lab, max(SHORTEST_GAP_S, clients.history.lease_s / 3)
        self._runtime = LineRuntime(runtimes, clients.clock.now, gap_s)
        sockets = Path(exits.enter_context(tempfile.TemporaryDirectory()))  # whose path is short
        # It is started again whenever it exits, as a container is.
        folder, command = shlex.quote(str(Path.cwd())), shlex.join(self._command)
        again = f"cd {folder}; while :; do {command}; sleep 0.5; done"
        for sidecar, program in zip(SIDECARS, PROGRAMS, strict=True):
            path, address = (
                str(sockets / sidecar),
                await exits.enter_async_context(self._runtime.listening(program)),
            )
            about = "--socket", path, "--name", sidecar, "--pool", POOL, "--reports-activity"
            own = {
                CONFIG_VARIABLE: str(lab.config(sidecar)),
                "COORDINATOR_KEYS__ENROLMENT": str(enrolment_key),
            }
            lab._processes.start(
                sidecar, python("coordinator", "replica", "sidecar", *about), **own
            )
            lab._processes.start(
                program, ["sh", "-c", again], SIDECAR_SOCKET=path, TEST_RUNTIME=address
            )

        async def joined() -> bool:
            return {each.name for each in await clients.operator.replicas()} >= set(SIDECARS)

        try:
            await until(joined, "the supervisor to join", JOIN_S)
        except Unavailable:
            raise self._did_not(
                "open a stream to $SIDECAR_SOCKET, and answer its first Deadline"
            ) from None

    async def _until_running(self, history: History, sandboxes: int) -> None:
        try:
            async with asyncio.timeout(JOIN_S):
                await super()._until_running(history, sandboxes)
        except TimeoutError:
            raise self._did_not("attach each session to $TEST_RUNTIME, and keep acting") from None

    def _did_not(self, what: str) -> InvalidInput:
        tails = (
            f"{name}: {self._lab._processes[name].log_tail()}"
            for name in (PROGRAMS[0], SIDECARS[0])
        )
        said = "\n".join([*self._runtime.mistakes, *tails])
        return InvalidInput(f"--supervisor: within {JOIN_S} s it did not {what}\n{said}")

    async def _disturb(self, clients: Clients, seconds: float, on_fault: OnFault) -> None:
        self._lab._acting = self._acting
        await super()._disturb(clients, seconds, on_fault)
        history = clients.history
        pauses = (f for f in history.faults if f.kind == "pause" and f.target in SIDECARS)
        if self._scenario in (MIXED, DECIDING) and not any(
            each.ended - each.began > history.lease_s for each in pauses
        ):
            history.caveats.append("no sidecar was paused for over a lease; raise --duration")

    def _acting(self) -> list[int]:
        """Return the place of each program that has sessions."""
        names = {span.replica_name for span in self._runtime.spans() if not span.closed}
        return [place for place, name in enumerate(PROGRAMS) if name in names]

    def _deck(self, nemesis: int, random: Random) -> list[str]:
        if self._scenario != MIXED or nemesis:
            return super()._deck(nemesis, random)
        return [*super()._deck(nemesis, random), *reversed(WITH_A_SUPERVISOR)]

    def _read_spans(self, history: History) -> None:
        super()._read_spans(history)
        history.spans += self._runtime.spans()

    def _failures(self) -> list[str]:
        return [*super()._failures(), *self._runtime.mistakes]
