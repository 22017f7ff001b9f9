"""The handler that a replica runs for each session, and the state that its sessions share."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, suppress
from functools import partial
from weakref import WeakValueDictionary

from coordinator import InvalidInput, Replica, Session, Terms, Upcoming
from coordinator.proxy.parser_pool import ParserPool
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.rules import Policy
from coordinator.proxy.supervisor import inbound, metrics
from coordinator.proxy.supervisor.attachment import Attachment, Rejected
from coordinator.proxy.supervisor.context import SandboxContext, Shared
from coordinator.proxy.supervisor.decision_log import DecisionLog, RecordTopic
from coordinator.proxy.supervisor.dialer import Dialer
from coordinator.proxy.supervisor.inbound import Inbound
from coordinator.proxy.supervisor.middleware import Middlewares
from coordinator.proxy.supervisor.runtime_dialer import RuntimeDialer, in_words, tell_of_its_end
from coordinator.proxy.supervisor.scheduler import FairScheduler
from coordinator.proxy.supervisor.service_client import ServiceClient
from coordinator.proxy.supervisor.service_probe import ServiceProbe
from coordinator.proxy.supervisor.settings import Settings
from coordinator.proxy.supervisor.throttle import Budget, Throttle, WorkspaceBudget
from coordinator.proxy.wire.channel import PROTOCOL, Channel
from coordinator.proxy.wire.sockets import listening
from coordinator.proxy.wire.streams import log
from coordinator.tasks import background

POLICIES_KEPT = 32


class Supervisor:
    def __init__(
        self, settings: Settings, dialer: Dialer, topic: RecordTopic | None = None
    ) -> None:
        self._settings, self._dialer = settings, dialer
        self._runtimes, self._attachments = RuntimeDialer(), dict[tuple[str, str], Attachment]()
        self._inbound = Inbound(self._attachments)
        self._log, self._scheduler = DecisionLog(settings.decision_log, topic), FairScheduler()
        self._workspaces = WeakValueDictionary[str, WorkspaceBudget]()
        self._policies = ParserPool(partial(_parse, settings), POLICIES_KEPT)
        self._service = ServiceProbe(settings.credentials)
        self._middlewares = Middlewares(settings.middlewares)
        service = ServiceClient(settings.credentials)
        self._shared = Shared(settings, dialer, self._middlewares, self._log, service)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._dialer.learn_own_servers()
        loops = self._log.run, self._dialer.refresh_own_servers, self._service.run
        async with self._middlewares.running(), background(*(run() for run in loops)):
            with closing(self._shared.service):
                yield

    def listening(self, address: Destination) -> AbstractAsyncContextManager[None]:
        """Accept connections into its sandboxes."""
        return listening(address, self._inbound.serve, inbound.MAX_CONNECTIONS)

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
            await replica.serve(
                self._supervise,
                prepare=self._prepare,
                terminate=tell_of_its_end,
                reports_activity=True,
            )

    async def _prepare(self, upcoming: Upcoming) -> None:
        with suppress(Rejected):
            await self._policy(upcoming.workspace, upcoming.terms)
            await self._runtimes.prepare(upcoming)

    async def _supervise(self, session: Session) -> None:
        with self._log.recording(session):
            await self._serve_session(session)

    async def _serve_session(self, session: Session) -> None:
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
        load, self._inbound.key = partial(self._policy, workspace), session.key
        shared.sessions += 1
        try:
            policy = await load(session.terms)  # a bad one is named even with no runtime
            tls, received = await self._runtimes.dial(
                session, address, session.runtime_key, throttle
            )
            with tls:
                if tls.protocol != PROTOCOL:
                    why = f"its runtime is of another release, and does not speak {PROTOCOL}"
                    return _hand_back(session, why)
                context = SandboxContext(session, policy, throttle, self._shared)
                channel = Channel(tls, is_supervisor=True, received=received)
                await self._run(Attachment(context, channel, load, self._service))
        except Rejected as why:
            log.warning("%r is given back: %r", session, str(why))
            session.reject(str(why))
        except OSError as error:
            _hand_back(session, f"lost its runtime at {address}: {in_words(error)}")
        finally:
            shared.sessions -= 1

    async def _run(self, attachment: Attachment) -> None:
        session = attachment.context.session
        self._attachments[key := (session.workspace, session.sandbox)] = attachment
        try:
            await attachment.run()
        finally:
            if self._attachments.get(key) is attachment:
                del self._attachments[key]

    async def _policy(self, workspace: str, terms: Terms) -> Policy | None:
        if terms.policy is None:
            return None
        if isinstance(policy := await self._policies.load(workspace, terms.policy), str):
            raise Rejected(policy)
        return policy


def _hand_back(session: Session, why: str) -> None:
    log.warning("%r is given back: %r", session, why)
    session.release(message=why)


def _parse(settings: Settings, document: bytes) -> Policy | str:
    try:
        policy = Policy(document, "policy", settings.ignore_binaries, settings.middlewares)
    except InvalidInput as error:
        return f"the policy is invalid: {error}"
    for_a_sidecar, for_run = (policy.problems(confined).values() for confined in (False, True))
    if for_a_sidecar and for_run:  # otherwise it depends on the runtime
        return f"the policy cannot be enforced: {next(iter(for_run))}"
    return policy
