"""The state that all routes share, and the authenticated caller of a request."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, NamedTuple
from urllib.parse import unquote

from fastapi import Depends, Request

from coordinator.api.log_index import LogIndex
from coordinator.engine.log.chain import Chain
from coordinator.engine.rules.state import State
from coordinator.errors import CoordinatorError, InvalidInput, Refused
from coordinator.protocol import tokens
from coordinator.protocol.claims import Bearer
from coordinator.protocol.enums import Reason, Role
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.replay.follower import Follower
from coordinator.sdk.command_client import CommandClient
from coordinator.sdk.verifier import Verifier
from coordinator.tasks import background
from coordinator.transport.connection import Connection

MAX_TOKEN_LIFE_S = 24 * 60 * 60
CLOCK_SKEW_S = 300


class Unauthenticated(CoordinatorError):
    pass


class ApiService:
    """Follows the cell's log to answer reads, and relays callers' commands to the cell."""

    def __init__(self, connection: Connection, key: SigningKey, timeout: float) -> None:
        self.connection, self.timeout = connection, timeout
        self.log_index = LogIndex()
        self.follower = Follower(connection, self.log_index.add)
        self.verifier = Verifier(self.follower, "", timeout)
        self.commands = CommandClient(connection, key, timeout)
        self.streams: Counter[tuple[Role, str]] = Counter()
        self.closing = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self.commands.open(), background(self.follower.run()):
            yield

    async def authenticate(self, token: str) -> "Caller":
        """Return the caller, if the log shows that the key that signed the token is current."""
        try:
            key_id = str(tokens.unverified(Bearer, token)[0].get("kid"))
            chain = await self.follower.current(self.timeout)
            key = chain.state.keys.get(key_id)
            if key is None or key.role not in (Role.AUTHORITY, Role.OPERATOR):
                raise InvalidInput("its kid is not a current authority or operator key")
            claims = tokens.verify(Bearer, token, PublicKey(key.raw))
        except InvalidInput as error:
            raise Unauthenticated(f"the token is not valid: {error}") from None
        left_s = claims.exp - self.connection.clock.wall_ms() // 1000
        if claims.cell != self.connection.cell:
            raise Unauthenticated("the token is for another cell")
        if not 0 < left_s <= MAX_TOKEN_LIFE_S + CLOCK_SKEW_S:
            raise Unauthenticated(
                "by the server's clock the token has expired, or lasts over a day"
            )
        if key.role is Role.AUTHORITY and not chain.state.authorities[key.holder].http:
            raise Refused(Reason.OUT_OF_SCOPE, "this authority is not declared with `http: true`")
        return Caller(self, chain, token, key_id, key.role, key.holder)


class Caller(NamedTuple):
    service: ApiService
    chain: Chain
    token: str
    key: str
    role: Role
    holder: str

    @property
    def state(self) -> State:
        return self.chain.state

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
