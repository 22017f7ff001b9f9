"""The state that all routes share, and the authenticated caller of a request."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Annotated, NamedTuple
from urllib.parse import unquote

from fastapi import Depends, Request

from coordinator.api.log_index import LogIndex
from coordinator.api.owners import OwnerConnections
from coordinator.engine.log.chain import Chain
from coordinator.engine.rules.state import State
from coordinator.errors import CoordinatorError, InvalidInput, Refused
from coordinator.protocol import tokens
from coordinator.protocol.claims import Bearer
from coordinator.protocol.enums import Reason, Role
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.replay.follower import Follower, follower_of
from coordinator.sdk.command_client import CommandClient
from coordinator.sdk.verifier import Verifier
from coordinator.tasks import background
from coordinator.transport.connection import Connection

MAX_TOKEN_LIFE_S = 24 * 60 * 60
CLOCK_SKEW_S = 300
KAFKA_READS_AT_ONCE = 4


class Unauthenticated(CoordinatorError):
    pass


class CellService:
    """Follows one cell's log to answer reads, and relays callers' commands to that cell."""

    def __init__(self, connection: Connection, key: SigningKey, timeout: float) -> None:
        self.log_index = LogIndex()
        self.follower = Follower(connection, self.log_index.add)
        self.verifier = Verifier([self.follower], "", timeout)
        self.commands = CommandClient(connection, key, timeout)


class ApiService:
    def __init__(self, connections: Sequence[Connection], key: SigningKey, timeout: float) -> None:
        """The first connection's cell decides whether the server is ready."""
        self.clock, self.timeout = connections[0].clock, timeout
        self.cells = {each.cell: CellService(each, key, timeout) for each in connections}
        self.home = self.cells[connections[0].cell]
        self.streams: Counter[tuple[Role, str]] = Counter()
        self.kafka_reads = defaultdict[tuple[Role, str], asyncio.Semaphore](
            partial(asyncio.Semaphore, KAFKA_READS_AT_ONCE)
        )
        self.closing = False
        self.owners = OwnerConnections(key)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as exits:
            for cell in self.cells.values():
                await exits.enter_async_context(cell.commands.open())
                await exits.enter_async_context(background(cell.follower.run()))
            yield

    async def authenticate(
        self, token: str, workspace: str | None = None, timeout: float | None = None
    ) -> "Caller":
        """Return the caller, if the log shows that the key that signed the token is current.

        That log is the token's own cell's, unless only another gives the key this `workspace`.
        """
        try:
            header, claims = tokens.unverified(Bearer, token)
            key_id, own = str(header.get("kid")), self.cells.get(claims.cell, self.home)
            others = [each.follower for each in self.cells.values() if each is not own]
            wanted = partial(_may_read, key_id=key_id, workspace=workspace)
            followers = [own.follower, *(others if workspace is not None else ())]
            chain = (await follower_of(followers, wanted, timeout or self.timeout)).chain
            key = chain.state.keys.get(key_id)
            if key is None or key.role not in (Role.AUTHORITY, Role.OPERATOR):
                raise InvalidInput("its kid is not a current authority or operator key")
            claims = tokens.verify(Bearer, token, PublicKey(key.raw))
        except InvalidInput as error:
            raise Unauthenticated(f"the token is not valid: {error}") from None
        left_s = claims.exp - self.clock.wall_ms() // 1000
        if claims.cell not in self.cells:
            raise Unauthenticated("the token is for another cell")
        if not 0 < left_s <= MAX_TOKEN_LIFE_S + CLOCK_SKEW_S:
            raise Unauthenticated(
                "by the server's clock the token has expired, or lasts over a day"
            )
        if key.role is Role.AUTHORITY and not chain.state.authorities[key.holder].http:
            raise Refused(Reason.OUT_OF_SCOPE, "this authority is not declared with `http: true`")
        return Caller(
            self, self.cells[chain.cell], chain, token, workspace, key_id, key.role, key.holder
        )


def _may_read(state: State, key_id: str, workspace: str | None) -> bool:
    key, found = state.keys.get(key_id), state.workspaces.get(workspace or "")
    if key is None or found is None:
        return False
    return key.role is Role.OPERATOR or key.holder == found.terms.authority


class Caller(NamedTuple):
    service: ApiService
    cell: CellService
    chain: Chain
    token: str
    workspace: str | None
    """The one that the request names, by which its cell was chosen."""
    key: str
    role: Role
    holder: str

    @property
    def state(self) -> State:
        return self.chain.state

    @property
    def kafka_reads(self) -> asyncio.Semaphore:
        """Each caller has its own, so that a tenant's slow reads hold up no operator's."""
        return self.service.kafka_reads[self.role, self.holder]

    def may_read(self, workspace: str | None) -> bool:
        """Return whether the caller is an operator, or this workspace's authority."""
        found = self.state.workspaces.get(workspace or "")
        mine = found is not None and found.terms.authority == self.holder
        return self.role is Role.OPERATOR or mine

    def require(self, workspace: str | None) -> None:
        """Raise `Refused` unless the caller may read the workspace, or with None the whole cell."""
        if not self.may_read(workspace):
            what = "an operator's token" if workspace is None else "that workspace's authority"
            raise Refused(Reason.OUT_OF_SCOPE, f"this needs {what}")


def decode_segment(segment: str) -> str:
    """Percent-decode a path segment. Routes match the raw path, so that an id may hold a slash."""
    try:
        return unquote(segment, errors="strict")
    except UnicodeDecodeError:
        raise InvalidInput("the path is not percent-encoded UTF-8") from None


async def _current_caller(request: Request) -> Caller:
    caller: Caller = request.scope["caller"]
    return caller


Authenticated = Annotated[Caller, Depends(_current_caller)]
