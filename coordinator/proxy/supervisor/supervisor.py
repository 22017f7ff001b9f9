"""The handler that a replica runs for each session, and what its sessions have in common."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from weakref import WeakValueDictionary

from anyio.abc import ByteStream

from coordinator import InvalidInput, PublicKey, Replica, Session, Terms
from coordinator.proxy.loader import Loader
from coordinator.proxy.masking.masker import SentSecrets
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.rules import Policy
from coordinator.proxy.supervisor.attachment import Attachment
from coordinator.proxy.supervisor.context import Context
from coordinator.proxy.supervisor.decisions import DecisionLog
from coordinator.proxy.supervisor.dialer import Dialer
from coordinator.proxy.supervisor.settings import Settings
from coordinator.proxy.supervisor.sharing import Budget, Share
from coordinator.proxy.supervisor.turns import Turns
from coordinator.proxy.supervisor.vault import Vault
from coordinator.proxy.wire.channel import Channel
from coordinator.proxy.wire.streams import GONE, log
from coordinator.proxy.wire.tls import identity_of
from coordinator.tasks import background

RUNTIME_PIN = "runtime"
REDIAL_S = 0.25
POLICIES_KEPT = 32
LOOKUPS_PER_WORKSPACE = 4
LOAD_EVERY_S = 2.0


class _Tenant:
    def __init__(self, settings: Settings) -> None:
        self.budget = Budget("workspace", settings.limits.workspace)
        self.lookups = asyncio.Semaphore(LOOKUPS_PER_WORKSPACE)


class Supervisor:
    def __init__(self, settings: Settings, dialer: Dialer) -> None:
        self._settings, self._dialer = settings, dialer
        self._log, self._turns = DecisionLog(settings.decision_log), Turns()
        self._tenants = WeakValueDictionary[str, _Tenant]()
        self._policies = Loader(partial(_parse, settings.ignore_binaries), POLICIES_KEPT)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._dialer.learn_own_servers()
        async with background(self._log.run(), self._dialer.keep_learning()):
            yield

    async def serve(self, replica: Replica) -> None:
        """Serve until cancelled. Raise `InvalidInput` at once if the pool waives receipts."""
        if replica.receipts == "waived":
            raise InvalidInput(
                f"pool {replica.pool} waives receipts, so no runtime would accept this supervisor; "
                "join a pool that has `receipts: required`"
            )
        async with background(_report_load(replica)):
            await replica.serve(self._supervise)

    async def _supervise(self, session: Session) -> None:
        """When the channel is lost the session is given back, and returns at a new epoch."""
        try:
            address = Destination.parse(session.pins.get(RUNTIME_PIN, ""))
        except ValueError:
            return log.error("%r needs a pin %s=HOST:PORT", session, RUNTIME_PIN)
        if session.grant is None or session.runtime_key is None:
            return log.error("%r has no grant or no runtime key", session)
        tenant = self._tenants.setdefault(session.workspace, _Tenant(self._settings))
        own = Budget("sandbox", self._settings.limits.sandbox)
        share = Share(self._turns, session.workspace, own, tenant.budget)
        make = partial(self._context, session, tenant, share, SentSecrets())
        try:
            async with await _reach(session, address, session.runtime_key, share) as transport:
                await Attachment(session, Channel(transport, opens=False), share, make).run()
        except GONE as error:
            log.warning("%r lost its runtime: %s", session, str(error) or "it hung up")

    async def _context(
        self,
        session: Session,
        tenant: _Tenant,
        share: Share,
        sent_secrets: SentSecrets,
        terms: Terms,
        svid: Callable[[], str | None],
    ) -> Context:
        policy: Policy | str = "the sandbox has no policy"
        if terms.policy is not None:
            policy = await self._policies.load(session.workspace, terms.policy)
        if isinstance(policy, str):
            log.warning("%r denies everything: %r", session, policy)
        return Context(
            *(session, terms, policy, share),
            vault=Vault(session, self._settings.credentials, share, svid),
            sent_secrets=sent_secrets,
            dialer=self._dialer,
            log=self._log,
            lookups=tenant.lookups,
            idle_s=self._settings.idle_seconds,
        )


def _parse(ignore_binaries: bool, document: bytes) -> Policy | str:
    try:
        policy = Policy(document, "policy", ignore_binaries)
    except InvalidInput as error:
        return f"the policy is invalid: {error}"
    return next(
        (f"the policy cannot be enforced: {why}" for why in policy.problems.values()), policy
    )


async def _reach(
    session: Session, address: Destination, key: PublicKey, share: Share
) -> ByteStream:
    """The runtime may still be starting. The cell decides how long that may take."""
    told = False
    while True:
        await share.turn()
        try:
            return await identity_of(session.key).dial(address, key)
        except GONE as error:
            if not told:
                log.warning("%r cannot reach its runtime at %s yet: %s", session, address, error)
            told = True
        await asyncio.sleep(REDIAL_S)


async def _report_load(replica: Replica) -> None:
    while True:
        before = time.process_time()
        await asyncio.sleep(LOAD_EVERY_S)
        # Never 1, at which even a recovering sandbox would be turned away.
        replica.report_load(min((time.process_time() - before) / LOAD_EVERY_S, 0.99))
