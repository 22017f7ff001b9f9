"""Build a Faust app, and keep it in its consumer group through failures."""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine
from typing import Any

import faust
from faust.assignor import PartitionAssignor
from faust.auth import Credentials, SASLCredentials, SSLCredentials

from coordinator.clock import SystemClock
from coordinator.config import KafkaSettings
from coordinator.ops.provision.workers import client_id
from coordinator.transport.kafka.options import connection_options
from coordinator.transport.kafka.topics import topic_name
from coordinator.transport.ports import Topic

SESSION_S = 6.0
"""The shortest session timeout that a broker allows by default."""
STOP_S = 5.0
RESTART_S = 1.0

Agent = Callable[[Any], Coroutine[Any, Any, None]]
OnAssigned = Callable[[set[int]], None]

log = logging.getLogger("coordinator.worker")


class _DisklessApp(faust.App):
    def _create_directories(self) -> None:
        """Create nothing: there are no tables, and a worker's file system may be read-only."""


async def stay_in_group(new_app: Callable[[], faust.App], leave: asyncio.Event) -> None:
    """Run an app, and a new one whenever it fails, until `leave` is set."""
    threading.excepthook = _ignore_closed_loop
    while not leave.is_set():
        app = new_app()
        member = asyncio.create_task(_run_app(app))
        leaving = asyncio.create_task(leave.wait())
        try:
            await asyncio.wait([member, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            member.cancel()
            leaving.cancel()
            stopping = asyncio.create_task(app.stop())
            await asyncio.wait([stopping], timeout=STOP_S)
            stopping.cancel()
        await SystemClock().wait(leave, RESTART_S)


def _ignore_closed_loop(failure: threading.ExceptHookArgs) -> None:
    """Report a thread's exception, unless it is Faust's thread finding the event loop closed.

    That thread cannot be stopped while Kafka hangs, so it can outlive the loop. asyncio has no
    exception class for a closed loop, only this message.
    """
    if str(failure.exc_value) != "Event loop is closed":
        threading.__excepthook__(failure)


async def _run_app(app: faust.App) -> None:
    try:
        await app.start()
        await app.wait_until_stopped()
    except Exception as error:  # cells run without an assignment, so this is never fatal
        log.warning("cannot take part in group %s (%r); trying again", app.conf.id, error)


def _credentials(kafka: KafkaSettings) -> Credentials | None:
    options = connection_options(kafka)
    if kafka.sasl is None:
        return SSLCredentials(options["ssl_context"]) if kafka.tls else None
    return SASLCredentials(
        mechanism=kafka.sasl,
        username=kafka.username,
        password=options["sasl_plain_password"],
        ssl_context=options["ssl_context"],  # with SASL, Faust ignores the app's own
    )


def make_app(
    kafka: KafkaSettings, group: str, topic: Topic, agent: Agent, assigned: OnAssigned, **more: Any
) -> faust.App:
    """Build an app in `group` that gives the topic's messages to `agent`."""
    app = _DisklessApp(
        group,
        broker=[f"kafka://{address}" for address in kafka.bootstrap.split(",")],
        broker_client_id=client_id(),
        broker_credentials=_credentials(kafka),
        store="memory://",
        web_enabled=False,
        topic_disable_leader=True,
        topic_allow_declare=False,
        table_standby_replicas=0,
        broker_session_timeout=SESSION_S,
        broker_heartbeat_interval=0.5,
        broker_request_timeout=15.0,
        broker_rebalance_timeout=10.0,
        stream_recovery_delay=0.0,
        **more,
    )

    async def on_assigned(_app: Any, /, *arguments: Any, **_: Any) -> None:
        # Every rebalance first revokes everything. Only its result is passed on, so the cells that
        # this worker keeps never stop.
        assigned({partition.partition for partition in arguments[0]})

    app.on_partitions_assigned.connect(on_assigned, weak=False)
    app.agent(app.topic(topic_name(kafka, topic), value_serializer="raw"))(agent)
    return app


def assigning_only(count: int) -> type[PartitionAssignor]:
    """Return an assignor that spreads only a topic's first `count` partitions over the members."""

    class FirstPartitions:
        def partitions_for_topic(self, _topic: str) -> set[int]:
            return set(range(count))

    class Assignor(PartitionAssignor):
        def assign(self, cluster: Any, member_metadata: Any) -> Any:
            shown: Any = FirstPartitions()  # it is all that Faust asks of the cluster
            return super().assign(shown, member_metadata)

    return Assignor
