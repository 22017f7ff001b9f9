"""The handler that a replica runs for each session, and the state that its sessions share."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from weakref import WeakValueDictionary

from coordinator import InvalidInput, PublicKey, Replica, Session, Terms
from coordinator.proxy.masking.masker import SentSecrets
from coordinator.proxy.parser_pool import ParserPool
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.rules import Policy
from coordinator.proxy.supervisor import metrics
from coordinator.proxy.supervisor.attachment import Attachment
from coordinator.proxy.supervisor.context import SandboxContext
from coordinator.proxy.supervisor.credential_cache import CredentialCache
from coordinator.proxy.supervisor.decision_log import DecisionLog
from coordinator.proxy.supervisor.dialer import Dialer
from coordinator.proxy.supervisor.middleware import Middlewares
from coordinator.proxy.supervisor.scheduler import FairScheduler
from coordinator.proxy.supervisor.service_probe import ServiceProbe
from coordinator.proxy.supervisor.settings import Settings
from coordinator.proxy.supervisor.throttle import Budget, Throttle, WorkspaceBudget
from coordinator.proxy.wire.channel import PROTOCOL, Channel
from coordinator.proxy.wire.identity import identity_of
from coordinator.proxy.wire.streams import log
from coordinator.proxy.wire.tls import TlsStream
from coordinator.tasks import background

REDIAL_S = 0.25
SLOW_DIAL_S = 1.5
POLICIES_KEPT = 32


class _Rejected(Exception):
    """The sandbox's policy is invalid, or has a rule that this supervisor cannot enforce."""


class Supervisor:
    def __init__(self, settings: Settings, dialer: Dialer) -> None:
        self._settings, self._dialer = settings, dialer
        self._log, self._scheduler = DecisionLog(settings.decision_log), FairScheduler()
        self._workspaces = WeakValueDictionary[str, WorkspaceBudget]()
        self._policies = ParserPool(partial(_parse, settings), POLICIES_KEPT)
        self._service = ServiceProbe(settings.credentials)
        self._middlewares = Middlewares(settings.middlewares)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._dialer.learn_own_servers()
        loops = self._log.run, self._dialer.refresh_own_servers, self._service.run
        async with self._middlewares.running(), background(*(run() for run in loops)):
            yield

    async def serve(self, replica: Replica) -> None:
        """Serve until cancelled. Raise `InvalidInput` at once if the pool waives receipts."""
        if replica.receipts == "waived":
            raise InvalidInput(
                f"pool {replica.pool} waives receipts, so no runtime would accept this supervisor; "
                "join a pool that has `receipts: required`"
            )
        metrics.export(self._workspaces, replica.pool)
        full_at = self._settings.full_at_connections
        async with background(metrics.report_load(replica, self._workspaces, full_at)):
            await replica.serve(self._supervise)

    async def _supervise(self, session: Session) -> None:
        """Serve one session. Losing the channel gives it back, to be assigned at a new epoch."""
        try:
            address = Destination.parse(session.runtime_address or "")
        except ValueError:
            return _hand_back(session, "it has no runtime address; `resume` can give it one")
        if session.grant is None or session.runtime_key is None:
            return _hand_back(session, "it has no grant or no runtime key")
        workspace, limits = session.workspace, self._settings.limits
        shared = self._workspaces.setdefault(
            workspace, WorkspaceBudget(workspace, limits.workspace)
        )
        throttle = Throttle(self._scheduler, Budget(limits.sandbox), shared)
        make_context = partial(self._context, session, throttle, SentSecrets())
        shared.sessions += 1
        try:
            await self._policy(session, session.terms)  # a bad one is named even with no runtime
            with await _dial_runtime(session, address, session.runtime_key, throttle) as tls:
                if tls.protocol != PROTOCOL:
                    why = f"its runtime is of another release, and does not speak {PROTOCOL}"
                    return _hand_back(session, why)
                await Attachment(session, Channel(tls), throttle, make_context, self._service).run()
        except _Rejected as why:
            log.warning("%r is given back: %r", session, str(why))
            session.reject(str(why))
        except OSError as error:
            _hand_back(session, f"lost its runtime at {address}: {_in_words(error)}")
        finally:
            shared.sessions -= 1

    async def _policy(self, session: Session, terms: Terms) -> Policy | None:
        if terms.policy is None:
            return None
        if isinstance(policy := await self._policies.load(session.workspace, terms.policy), str):
            raise _Rejected(policy)
        return policy

    async def _context(
        self,
        session: Session,
        throttle: Throttle,
        sent_secrets: SentSecrets,
        terms: Terms,
        svid: Callable[[], str | None],
    ) -> SandboxContext:
        return SandboxContext(
            *(session, terms, await self._policy(session, terms), throttle),
            credentials=CredentialCache(session, self._settings.credentials, throttle, svid),
            sent_secrets=sent_secrets,
            dialer=self._dialer,
            middlewares=self._middlewares,
            log=self._log,
            idle_s=self._settings.idle_seconds,
        )


def _hand_back(session: Session, why: str) -> None:
    log.warning("%r is given back: %r", session, why)
    session.release(message=why)


def _in_words(error: BaseException) -> str:
    if isinstance(error, ssl.SSLError):
        return "what answers there does not hold the sandbox's runtime key"
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused"
    return str(error) or ("it does not answer" if isinstance(error, TimeoutError) else "it hung up")


def _parse(settings: Settings, document: bytes) -> Policy | str:
    try:
        policy = Policy(document, "policy", settings.ignore_binaries, settings.middlewares)
    except InvalidInput as error:
        return f"the policy is invalid: {error}"
    problem = next(iter(policy.problems.values()), None)
    return policy if problem is None else f"the policy cannot be enforced: {problem}"


async def _dial_runtime(
    session: Session, address: Destination, key: PublicKey, throttle: Throttle
) -> TlsStream:
    """Retry until the runtime answers, since it may be starting. The cell sets the time limit."""
    unreachable, warned = f"cannot reach its runtime at {address}", False
    while True:
        await throttle.wait_turn()
        # The cell may withdraw the session before a dial that gets no answer has timed out.
        silent = f"{unreachable}: {_in_words(TimeoutError())}"
        slow = asyncio.get_running_loop().call_later(SLOW_DIAL_S, session.explain, silent)
        try:
            return await identity_of(session.key).dial(address, key)
        except OSError as error:
            if not warned:
                log.warning("%r %s yet: %s", session, unreachable, error)
            warned = True
            session.explain(f"{unreachable}: {_in_words(error)}")
        finally:
            slow.cancel()
        await asyncio.sleep(REDIAL_S)
