"""The sidecar's gRPC server. Each stream is one replica."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import grpc
from google.protobuf.message import DecodeError
from grpc import StatusCode

from coordinator import (
    CoordinatorError,
    Dismissed,
    InvalidInput,
    Reason,
    Refused,
    Replica,
    Unavailable,
)
from coordinator.clock import Clock
from coordinator.sidecar import sidecar_pb2 as pb
from coordinator.sidecar.program import Hung, Program
from coordinator.tasks import background

SERVICE = pb.DESCRIPTOR.services_by_name["Sidecar"].full_name
MAX_STREAMS = 8
MAX_PATH_BYTES = 107
STOP_S = 1.0

Join = Callable[[], AbstractAsyncContextManager[Replica]]
Context = grpc.aio.ServicerContext[pb.Requests, pb.Events]
Outcome = tuple[StatusCode, str]

log = logging.getLogger("coordinator.replica")


class _Closed(Exception):
    """The program has closed its side of the stream."""


class Sidecar:
    def __init__(
        self, join: Join, clock: Clock, drain_s: float | None, reports_activity: bool
    ) -> None:
        self._join, self._clock = join, clock
        self._drain_s, self._reports_activity = drain_s, reports_activity
        self._streams: dict[asyncio.Task[Outcome], Program] = {}
        self._replicas: set[Replica] = set()
        self._is_draining = False

    @property
    def ready(self) -> bool:
        return any(each.ready for each in self._replicas)

    @asynccontextmanager
    async def listening(self, path: Path) -> AsyncIterator[None]:
        _require_free(path := path.absolute())
        handler: Any = grpc.stream_stream_rpc_method_handler(
            self._serve, pb.Requests.FromString, pb.Events.SerializeToString
        )
        server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(SERVICE, {"Serve": handler})]
        )
        before = os.umask(0o177)  # so that it is never open to another user, even briefly
        try:
            server.add_insecure_port(f"unix:{quote(str(path))}")
        except RuntimeError:
            raise InvalidInput(f"cannot listen on {path}") from None
        finally:
            os.umask(before)
        await server.start()
        try:
            yield
        finally:
            for task in self._streams:
                task.cancel()
            await self._until_all_have_left()
            await server.stop(STOP_S)

    async def drain(self) -> None:
        self._is_draining = True
        for program in self._streams.values():
            program.wants_to_drain.set()
        await self._until_all_have_left()

    async def _until_all_have_left(self) -> None:
        if self._streams:
            await asyncio.wait(self._streams)

    async def _serve(self, requests: AsyncIterable[pb.Requests], context: Context) -> None:
        if self._is_draining or len(self._streams) >= MAX_STREAMS:
            why = "it is stopping" if self._is_draining else f"it has {MAX_STREAMS} streams already"
            await context.abort(StatusCode.UNAVAILABLE, why)
        program = Program(self._clock)
        # Leaving the pool takes a while, and gRPC cancels this handler when the stream breaks.
        task = asyncio.create_task(self._outcome_of(program, requests, context))
        self._streams[task] = program
        task.add_done_callback(self._streams.pop)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        code, why = (
            (StatusCode.UNAVAILABLE, "it has stopped") if task.cancelled() else task.result()
        )
        if code is not StatusCode.OK:
            log.warning("a program's stream has ended: %s", why)
            await context.abort(code, why)

    async def _outcome_of(
        self, program: Program, requests: AsyncIterable[pb.Requests], context: Context
    ) -> Outcome:
        """The stream stays open until the replica has left, so that the program can confirm."""
        problem: asyncio.Queue[Exception] = asyncio.Queue()

        async def report(work: Any) -> None:
            try:
                await work
                raise _Closed
            except Exception as error:
                problem.put_nowait(error)

        async def raise_the_problem() -> None:
            raise await problem.get()

        loops = program.read(requests), program.write(context.write), program.keep_renewing()
        try:
            async with background(*map(report, loops)), background(raise_the_problem()):
                await self._take_part(program)
        except Hung:
            return StatusCode.DEADLINE_EXCEEDED, "the program did not answer a Deadline in time"
        except Dismissed as error:
            return StatusCode.ABORTED, str(error)
        except Unavailable as error:
            return StatusCode.UNAVAILABLE, str(error)
        except CoordinatorError as error:
            may_pass = isinstance(error, Refused) and error.reason == Reason.LIMIT_REACHED
            return StatusCode.UNAVAILABLE if may_pass else StatusCode.FAILED_PRECONDITION, str(
                error
            )
        except (_Closed, grpc.aio.BaseError):
            return StatusCode.CANCELLED, "the program has closed it"
        except DecodeError:
            return StatusCode.INVALID_ARGUMENT, "a message is not Requests"
        return StatusCode.OK, ""

    async def _take_part(self, program: Program) -> None:
        await program.has_answered.wait()
        async with self._join() as replica:
            log.info("replica %r joined pool %s as %s", replica.name, replica.pool, replica.id)
            program.joined(replica)
            self._replicas.add(replica)
            try:
                serving = replica.serve(program.supervise, reports_activity=self._reports_activity)
                async with background(serving):
                    await program.wants_to_drain.wait()
                    await replica.drain(self._drain_s)
            finally:
                self._replicas.discard(replica)
                await program.until_all_have_stopped()


def _require_free(path: Path) -> None:
    """gRPC would silently replace a socket that another sidecar is using."""
    if len(os.fsencode(path)) > MAX_PATH_BYTES:
        raise InvalidInput(f"a socket's path has at most {MAX_PATH_BYTES} bytes, unlike {path}")
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise InvalidInput(f"cannot listen on {path}: its folder is missing, or cannot be written")
    if path.exists() and not path.is_socket():
        raise InvalidInput(f"cannot listen on {path}: it exists, and is not a socket")
    with (
        socket.socket(socket.AF_UNIX) as probe,
        suppress(FileNotFoundError, ConnectionRefusedError),
    ):
        probe.connect(str(path))
        raise InvalidInput(f"cannot listen on {path}: another process does")
