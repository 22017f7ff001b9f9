"""What one context has been lent by the credential service: secrets and intermediates."""

import asyncio
import ssl
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.serialization import PublicFormat

from coordinator import PublicKey, Session
from coordinator.proxy import certificates
from coordinator.proxy.policy.globs import StepBudget
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.patterns import scope_of
from coordinator.proxy.policy.targets import Target
from coordinator.proxy.refusals import Refusal
from coordinator.proxy.supervisor.settings import CredentialService
from coordinator.proxy.supervisor.sharing import Share
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.streams import GONE, Messages, log
from coordinator.proxy.wire.tls import Identity, identity_of

ASK_S = 20.0
SECRETS_KEPT = 64
HOSTS_KEPT = 32
INTERMEDIATES_KEPT = 128


class _Loan(NamedTuple):
    released: m.Released
    until: float


class _Intermediate(NamedTuple):
    certificate: x509.Certificate
    hosts: frozenset[str]

    def has_left(self, share: float) -> bool:
        left = self.certificate.not_valid_after_utc - datetime.now(UTC)
        return left > share * certificates.INTERMEDIATE_LIFE


async def ask(identity: Identity, service: CredentialService, request: m.Message) -> m.Message:
    """Raises `Refusal` if the service declines or cannot be reached."""
    address, key = Destination.parse(service.address), PublicKey.parse(service.key)
    try:
        async with asyncio.timeout(ASK_S), await identity.dial(address, key) as stream:
            messages = Messages(stream)
            await messages.send(request)
            answer = await messages.receive()
    except GONE as error:
        # The error may name the service's address, which is not the agent's to know.
        log.warning("no answer from the credential service at %s: %r", address, error)
        raise Refusal("credential_unavailable", "the credential service does not answer") from None
    if isinstance(answer, m.Declined):
        raise Refusal(answer.code, answer.detail)
    return answer


class Vault:
    def __init__(
        self,
        session: Session,
        service: CredentialService,
        share: Share,
        svid: Callable[[], str | None],
    ) -> None:
        self._session, self._service, self._share, self._svid = session, service, share, svid
        self._loans: dict[tuple[str, Destination, bool], _Loan] = {}
        self._intermediates: list[_Intermediate] = []
        self._contexts: dict[str, tuple[_Intermediate, ssl.SSLContext]] = {}
        self._asking = asyncio.Lock()

    async def secret(
        self, key: str, destination: Destination, tls: bool, target: Target
    ) -> m.Released:
        """Borrow a secret for one request, or raise `Refusal`."""
        subject = key, destination, tls

        def lent() -> m.Released | None:
            loan = self._loans.get(subject)
            usable = loan and time.monotonic() < loan.until and _binds(loan.released, target)
            return loan.released if loan and usable else None

        if released := lent():
            return released
        async with self._asking:
            if not (released := lent()):
                await self._share.spend("credentials")
                asked_at, where = time.monotonic(), str(destination)
                want = m.WantSecret(
                    owner=self._owner(),
                    key=key,
                    destination=where,
                    tls=tls,
                    path=target.path,
                    svid=self._svid(),
                )
                released = m.expect(m.Released, await self._ask(want))
                self._loans[subject] = _Loan(released, asked_at + released.life_s)
                self.forget_expired()
                # An older service checks one reading of the path, and the upstream may use another.
                if not _binds(released, target):
                    why = f"{key} is not bound to {destination}{target.path}"
                    raise Refusal("credential_endpoint_mismatch", why)
        return released

    def forget_expired(self) -> None:
        loans = list(self._loans.items())[-SECRETS_KEPT:]
        self._loans = {subject: loan for subject, loan in loans if loan.until > time.monotonic()}

    async def server_context(self, host: str) -> ssl.SSLContext:
        """Return a TLS context with a certificate for `host`, which refuses any other SNI."""
        intermediate = await self._intermediate_for(host)
        made_under, context = self._contexts.pop(host, (None, None))
        if context is None or made_under is not intermediate:
            issuer = certificates.Issuer(intermediate.certificate.subject, self._signing_key)
            leaf = certificates.for_host(issuer, host, self._leaf_key.public)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._leaf_key.load(context, leaf, intermediate.certificate)
            # An agent may shut down its side with no close_notify. HTTP detects a cut request.
            context.options |= getattr(ssl, "OP_IGNORE_UNEXPECTED_EOF", 0)
            context.set_alpn_protocols(["http/1.1"])
            context.sni_callback = lambda _, name, __: _unless_named(host, name)
        self._contexts[host] = intermediate, context
        if len(self._contexts) > HOSTS_KEPT:
            del self._contexts[next(iter(self._contexts))]
        return context

    @cached_property
    def _signing_key(self) -> certificates.PrivateKey:
        return certificates.new_key()

    @cached_property
    def _leaf_key(self) -> certificates.Keyholder:
        return certificates.Keyholder()

    async def _intermediate_for(self, host: str) -> _Intermediate:
        """Renew one at half of its life, and use it to the end while the service is down."""
        if held := self._held_for(host, 1 / 2):
            return held
        async with self._asking:
            if held := self._held_for(host, 1 / 2):
                return held
            await self._share.spend("credentials")
            key = self._signing_key.public_key().public_bytes(
                certificates.PEM, PublicFormat.SubjectPublicKeyInfo
            )
            want = m.WantIntermediate(owner=self._owner(), key=key.decode(), host=host)
            try:
                answer = m.expect(m.Certified, await self._ask(want))
            except Refusal as refusal:
                log.warning("%r got no certificate for %s: %s", self._session, host, refusal.detail)
                if held := self._held_for(host, 1 / 60):
                    return held
                raise
            made = x509.load_pem_x509_certificate(answer.certificate.encode())
            fresh = _Intermediate(made, certificates.permitted_hosts(made))
            others = [each for each in self._intermediates if each.hosts != fresh.hosts]
            self._intermediates = [fresh, *others][:INTERMEDIATES_KEPT]
            return fresh

    def _held_for(self, host: str, share_left: float) -> _Intermediate | None:
        names = certificates.covering(host)
        covering = (each for each in self._intermediates if not each.hosts.isdisjoint(names))
        return next((each for each in covering if each.has_left(share_left)), None)

    def _owner(self) -> m.Owner:
        session = self._session
        session.check()
        proof = session.prove(m.CREDENTIALS_CHALLENGE)
        return m.Owner(
            workspace=session.workspace, sandbox=session.sandbox, epoch=session.epoch, proof=proof
        )

    async def _ask(self, request: m.Message) -> m.Message:
        return await ask(identity_of(self._session.key), self._service, request)


def _binds(released: m.Released, target: Target) -> bool:
    return scope_of(released.path).contains(target, StepBudget())


def _unless_named(host: str, name: str | None) -> int | None:
    agrees = name is None or name.lower().removesuffix(".") == host
    return None if agrees else ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
