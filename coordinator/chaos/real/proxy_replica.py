"""The proxy's real supervisor under its parent process, with its spans recorded."""

import os
import sys
from functools import partial
from pathlib import Path

import uvloop

from coordinator import Config, Replica, Session, run_replicas
from coordinator.chaos.real.replica import recording, with_enrolment_key
from coordinator.chaos.supervisor import SpanRecorder
from coordinator.chaos.tenants import POOL
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.supervisor.dialer import Dialer
from coordinator.proxy.supervisor.settings import Settings
from coordinator.proxy.supervisor.supervisor import Supervisor
from coordinator.transport.connection import server_addresses


class _Recorded(Supervisor):
    watched_by: tuple[SpanRecorder, Replica]

    async def _supervise(self, session: Session) -> None:
        recorder, replica = self.watched_by
        watched = recorder.add(session, replica)
        try:
            await super()._supervise(session)
        finally:
            watched.handler_running = False


async def _serve(config: Config, party: str, address: str, settings: Settings) -> None:
    proxy = _Recorded(settings, Dialer(settings, partial(server_addresses, config)))
    name = f"{party}:{os.getpid()}"
    async with (
        recording() as recorder,
        proxy.running(),
        proxy.listening(Destination.parse(address)),
        Replica.connect(config, pool=POOL, name=name, address=address, timeout=120) as replica,
    ):
        proxy.watched_by = recorder, replica
        await proxy.serve(replica)


def main(party: str, address: str, enrolment_key: str, settings_file: str) -> int:
    config, settings = with_enrolment_key(enrolment_key), Settings.read(Path(settings_file))
    return run_replicas(lambda _: uvloop.run(_serve(config, party, address, settings)), config)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
