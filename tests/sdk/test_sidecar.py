"""The sidecar's real gRPC server and a scripted program, in a cell whose time the test moves."""

import asyncio
import stat
import subprocess
import sys
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from urllib.parse import quote

import grpc
import pytest

from coordinator import InvalidInput, Replica
from coordinator.sidecar import sidecar_pb2 as pb
from coordinator.sidecar.server import SERVICE, Sidecar
from coordinator.testing import MemoryCell
from coordinator.testing.cell import MemoryTransport
from tests.sdk.conftest import Recorder, where

ROOT = Path(__file__).parents[2]


class Script:
    def __init__(self, cell, sidecar, path):
        self.cell, self.sidecar, self.path = cell, sidecar, path
        self.events, self.deadline, self.answers, self.skew_s = [], 0, True, 0
        self._sent, self._asked = asyncio.Queue(), False

    def open(self, channel):
        async def batches():
            while True:
                yield await self._sent.get()

        codecs = pb.Requests.SerializeToString, pb.Events.FromString
        self.call = channel.stream_stream(f"/{SERVICE}/Serve", *codecs)(batches())
        self._reading = asyncio.create_task(self._read())
        self._reading.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def _read(self):
        async for batch in self.call:
            for event in batch.events:
                if event.HasField("deadline"):
                    self.deadline = event.deadline.boot_time_ns / 1e9
                    if self.answers:
                        now_ns = round((self.cell.now + self.skew_s) * 1e9)
                        self.send(0, alive=pb.Alive(boot_time_ns=now_ns))
                else:
                    self.events.append(event)

    def send(self, session, **kind):
        self._sent.put_nowait(pb.Requests(requests=[pb.Request(session=session, **kind)]))

    async def step(self):
        """gRPC runs in real time, so the cell's clock waits for each answer that is on its way."""
        await asyncio.sleep(0.001)
        programs = self.sidecar._streams.values()
        while self.answers and any(each._asked_at is not None for each in programs):
            await asyncio.sleep(0.001)
            await self.cell.settle()
        await self.cell.advance(0.05)

    async def until(self, probe):
        while not (found := await probe()):
            await self.step()
        return found

    async def next(self, kind):
        async def found():
            return next((each for each in self.events if each.HasField(kind)), None)

        self.events.remove(event := await self.until(found))
        return event

    async def activate(self, name):
        await self.cell.authority.admit(name, policy=b"first")
        started = await self.next("started")
        self.send(started.session, activate=pb.Activate())
        await self.next("activated")
        return started.session

    async def reaches(self, name, *wanted):
        async def there():
            return (await where(self.cell, name))[: len(wanted)] == wanted

        await self.until(there)

    async def outcome(self):
        async def over():
            return self.call.done()

        await self.until(over)
        return await self.call.code(), await self.call.details()


@asynccontextmanager
async def scripted(lease=4, **settings):
    async with AsyncExitStack() as exits:
        cell = await exits.enter_async_context(MemoryCell(lease=lease))
        path = Path(exits.enter_context(tempfile.TemporaryDirectory())) / "a socket?"

        @asynccontextmanager
        async def join():
            connection = cell._connect(MemoryTransport(cell._servers))
            replica = Replica(connection, cell._keys.enrolment, "default", name="own", capacity=9)
            async with replica._membership(10):
                yield replica

        sidecar = Sidecar(join, cell._clock, None, reports_activity=True)
        await exits.enter_async_context(sidecar.listening(path))
        channel = await exits.enter_async_context(
            grpc.aio.insecure_channel(f"unix:{quote(str(path))}")
        )
        vars(script := Script(cell, sidecar, path)).update(settings)
        script.open(channel)
        try:
            yield script
        finally:
            script.answers = False
            script.call.cancel()
            while sidecar._streams:
                await script.step()


async def test_only_its_own_user_can_open_the_socket_and_no_second_sidecar_takes_it():
    async with scripted() as program:
        assert stat.S_IMODE(program.path.stat().st_mode) == 0o600
        with pytest.raises(InvalidInput, match="another process does"):
            await program.sidecar.listening(program.path).__aenter__()


async def test_a_release_is_confirmed_when_the_program_has_stopped():
    async with scripted() as program:
        session, cell = await program.activate("box"), program.cell
        await cell.authority.suspend("box")
        assert (await program.next("ended")).ended.cause == "suspended"
        deadline = program.deadline
        for _ in range(10):
            await program.step()
        assert (await where(cell, "box"))[0] == "releasing"
        program.send(session, stopped=pb.Stopped())
        await program.reaches("box", "suspended")
        assert cell.now < deadline


async def test_with_no_word_a_release_waits_for_the_deadline_and_other_sessions_go_on():
    async with scripted() as program:
        cell = program.cell
        await program.activate("other")
        await program.activate("box")
        deadline = program.deadline
        await cell.authority.suspend("box")
        await program.reaches("box", "suspended")
        assert cell.now >= deadline
        assert [each.WhichOneof("kind") for each in program.events] == ["ended"]
        assert await where(cell, "other") == ("active", "own", 1)


@pytest.mark.parametrize("fault", ["hangs", "closes"])
async def test_a_program_that_hangs_or_goes_loses_its_sessions_at_its_deadline(fault):
    async with scripted() as program:
        await program.activate("box")
        await program.cell.add_replica("successor", Recorder())
        await program.step()
        program.answers = False
        if fault == "closes":
            program.call.cancel()
        await program.reaches("box", "active", "successor")
        assert program.cell.now >= program.deadline
        if fault == "hangs":
            assert (await program.outcome())[0] == grpc.StatusCode.DEADLINE_EXCEEDED


async def test_a_program_that_goes_loses_its_sessions_before_a_long_lease_ends():
    async with scripted(lease=120) as program:
        await program.activate("box")
        await program.cell.add_replica("successor", Recorder())
        program.answers = False
        program.call.cancel()
        await program.reaches("box", "active", "successor")
        assert program.deadline <= program.cell.now < program.deadline + 5


async def test_a_move_waits_for_the_programs_quiet_moment_and_a_drain_ends_the_stream():
    async with scripted() as program:
        session = await program.activate("box")
        await program.cell.add_replica("successor", Recorder())
        program.send(0, drain=pb.Drain())
        assert (await program.next("move")).move.state == pb.Move.PLANNED
        for _ in range(10):
            await program.step()
        assert await where(program.cell, "box") == ("active", "own", 1)
        program.send(session, release=pb.Release(reason=pb.Release.QUIET))
        await program.reaches("box", "active", "successor")
        assert (await program.outcome())[0] == grpc.StatusCode.OK


@pytest.mark.parametrize("is_current", [True, False])
async def test_a_rejection_counts_only_for_the_revision_that_it_names(is_current):
    async with scripted() as program:
        session, authority, sent = await program.activate("box"), program.cell.authority, []
        for policy in (b"second", b"third"):
            await authority.revise("box", policy=policy)
            sent.append((await program.next("revised")).revised.terms)
        assert [each.policy for each in sent] == [b"second", b"third"]
        named = {"revision": sent[is_current].revision, "message": "no such rule"}
        program.send(session, release=pb.Release(reason=pb.Release.POLICY_REJECTED, **named))

        async def handed_back():
            return (status := await authority.inspect("box")).message and status

        status = await program.until(handed_back)
        assert (status.rejected, status.message) == (is_current, "no such rule")


async def test_a_revision_is_named_before_any_later_deadline_while_its_policy_is_missing(
    monkeypatch,
):
    async with scripted() as program:
        await program.activate("box")
        monkeypatch.setattr(
            "coordinator.sdk.replica.policies.PolicyCache.terms", lambda *_: asyncio.Future()
        )
        await program.step()
        deadline = program.deadline
        await program.cell.authority.revise("box", policy=b"second")
        while program.deadline <= deadline + 1:
            await program.step()
        assert [each.WhichOneof("kind") for each in program.events][:1] == ["outdated"]


@pytest.mark.parametrize("skew_s", [-5, 5])
async def test_a_program_on_another_clock_never_joins(skew_s):
    async with scripted(skew_s=skew_s) as program:
        code, why = await program.outcome()
        assert (code, "CLOCK_BOOTTIME" in why) == (grpc.StatusCode.FAILED_PRECONDITION, True)
        assert await program.cell.operator.replicas() == []


def test_the_generated_code_is_of_the_present_proto(tmp_path):
    folder = ROOT / "schemas" / "sidecar" / "v1"
    command = "-m", "grpc_tools.protoc", f"-I{folder}", f"--python_out={tmp_path}", "sidecar.proto"
    subprocess.run([sys.executable, *command], check=True)
    assert (tmp_path / "sidecar_pb2.py").read_text() == Path(pb.__file__).read_text()
