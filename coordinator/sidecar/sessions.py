"""Pass one session on to the program, and do what the program asks about it."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from coordinator import Fenced, InvalidInput, Session, Terms
from coordinator.sdk.replica.delegation import Delegation
from coordinator.sidecar import sidecar_pb2 as pb
from coordinator.tasks import background

MAX_UNACKNOWLEDGED = 8
"""Acknowledging an older revision would change nothing, since a newer one is waiting."""
_MOVES = {None: pb.Move.NONE, "planned": pb.Move.PLANNED, "imminent": pb.Move.IMMINENT}


class RemoteSession:
    def __init__(
        self,
        number: int,
        session: Session,
        delegation: Delegation,
        emit: Callable[[pb.Event], None],
    ) -> None:
        self._number, self._session, self._delegation, self._emit = (
            number,
            session,
            delegation,
            emit,
        )
        self._receipt: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._told = self._last_sent = session.terms.revision.number
        self._unacknowledged: dict[int, Terms] = {}
        # Only the program knows of a quiet moment, so a move waits until it says so.
        self._postponed, self._busy, self._is_busy = ExitStack(), ExitStack(), False
        self.has_been_told_to_stop, self.stopped = False, asyncio.Event()

    async def run(self) -> None:
        """Run until the session ends."""
        session = self._session
        self._postponed.enter_context(session.postpone_move())
        self._tell(started=_started(session))
        activation = await session.activate(await self._receipt or None)
        self.catch_up()
        self._tell(activated=pb.Activated(activation=activation))
        async with background(self._pass_on_moves()):
            async for terms in session.revisions():
                self._last_sent = terms.revision.number
                self._told = max(self._told, self._last_sent)
                self._unacknowledged[terms.revision.number] = terms
                if len(self._unacknowledged) > MAX_UNACKNOWLEDGED:
                    del self._unacknowledged[min(self._unacknowledged)]
                self._tell(revised=pb.Revised(terms=_terms(terms)))

    def catch_up(self) -> None:
        """Tell the program at once of an end or a revision that `run` has not come to yet."""
        if (why := self._delegation.ended) is not None:
            self._tell(ended=pb.Ended(cause=self._session.cause, message=why))
            self.has_been_told_to_stop = True
        elif (latest := self._delegation.revision) > self._told:
            self._told = latest
            self._tell(outdated=pb.Outdated(revision=latest))

    def close(self) -> None:
        self._busy.close()
        self._postponed.close()

    def handle(self, request: pb.Request) -> None:
        """A request that cannot be right ends the session, with the cause in its status."""
        try:
            with suppress(Fenced):
                self._handle(request)
        except InvalidInput as error:
            self._session.release(message=f"its supervisor made a bad request: {error}")

    def _handle(self, request: pb.Request) -> None:
        session = self._session
        match request.WhichOneof("kind"):
            case "prove":
                proof = session.prove(challenge := request.prove.challenge)
                self._tell(proof=pb.Proof(challenge=challenge, proof=proof, grant=session.grant))
            case "activate" if not self._receipt.done():
                self._receipt.set_result(request.activate.receipt)
            case "acknowledge":
                self._acknowledge(request.acknowledge.revision)
            case "busy" if request.busy.busy != self._is_busy:
                self._is_busy = request.busy.busy
                self._busy.close()
                if self._is_busy:
                    self._busy.enter_context(session.busy())
            case "explain":
                session.explain(request.explain.message or None)
            case "release":
                self.stopped.set()
                self._release(request.release)
            case "stopped":
                self.stopped.set()
                session.release(message="its supervisor stopped without being told to")

    def _acknowledge(self, revision: int) -> None:
        if revision > self._session.terms.revision.number:
            if revision > self._last_sent:
                raise InvalidInput(f"revision {revision} was never sent to it")
            if terms := self._unacknowledged.get(revision):
                self._session.acknowledge(terms)
            self._unacknowledged = {n: t for n, t in self._unacknowledged.items() if n > revision}

    def _release(self, release: pb.Release) -> None:
        session, self.has_been_told_to_stop = self._session, True
        if release.reason == pb.Release.QUIET:
            self.close()  # which ends the session, unless the move has been called off
        if release.reason == pb.Release.POLICY_REJECTED and release.revision == self._last_sent:
            session.reject(release.message or "its supervisor cannot enforce the policy")
        is_gone = release.reason == pb.Release.RUNTIME_GONE
        session.release(runtime_gone=is_gone, message=release.message or None)

    async def _pass_on_moves(self) -> None:
        async for move in self._session.moves():
            self._tell(move=pb.Move(state=_MOVES[move]))

    def _tell(self, **kind: Any) -> None:
        if not self.has_been_told_to_stop:
            self._emit(pb.Event(session=self._number, **kind))


def _started(session: Session) -> pb.Started:
    return pb.Started(
        workspace=session.workspace,
        sandbox=session.sandbox,
        generation=session.generation,
        epoch=session.epoch,
        authority=session.authority,
        namespace_uid=session.namespace_uid,
        protocol=session.protocol,
        pins=dict(session.pins),
        runtime_address=session.runtime_address,
        runtime_key=str(session.runtime_key or ""),
        grant=session.grant,
        terms=_terms(session.terms),
    )


def _terms(terms: Terms) -> pb.Terms:
    revision = terms.revision
    return pb.Terms(
        revision=revision.number,
        policy=terms.policy,
        policy_revision=revision.policy_revision,
        policy_hash=revision.policy_hash,
        provider_revision=revision.provider_revision,
        config_revision=revision.config_revision,
        auth_epoch=revision.auth_epoch,
        labels=dict(terms.labels),
    )
