"""What one context has been lent by the credential service: secrets, and an intermediate."""

import asyncio
import ssl
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.serialization import PublicFormat

from coordinator import PublicKey, Session
from coordinator.proxy import certificates
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.targets import Target, in_scope
from coordinator.proxy.refusals import Refusal
from coordinator.proxy.supervisor.settings import CredentialService
from coordinator.proxy.supervisor.sharing import Share
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.streams import GONE, Messages
from coordinator.proxy.wire.tls import Identity, identity_of

ASK_S = 20.0
SECRETS_KEPT = 64
HOSTS_KEPT = 32


class _Loan(NamedTuple):
    released: m.Released
    until: float


class _Signer(NamedTuple):
    issuer: certificates.Issuer
    certificate: x509.Certificate
    holder: certificates.Keyholder
    contexts: dict[str, ssl.SSLContext]


async def ask(identity: Identity, service: CredentialService, request: m.Message) -> m.Message:
    """Raises `Refusal` if the service declines or cannot be reached."""
    address, key = Destination.parse(service.address), PublicKey.parse(service.key)
    try:
        async with asyncio.timeout(ASK_S), await identity.dial(address, key) as stream:
            messages = Messages(stream)
            await messages.send(request)
            answer = await messages.receive()
    except GONE:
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
        self._signer: _Signer | None = None
        self._asking = asyncio.Lock()

    async def secret(self, key: str, destination: Destination, tls: bool, target: Target) -> str:
        subject = key, destination, tls

        def lent() -> m.Released | None:
            loan = self._loans.get(subject)
            usable = loan and time.monotonic() < loan.until and in_scope(loan.released.path, target)
            return loan.released if loan and usable else None

        if released := lent():
            return released.secret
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
        return released.secret

    def forget_expired(self) -> None:
        loans = list(self._loans.items())[-SECRETS_KEPT:]
        self._loans = {subject: loan for subject, loan in loans if loan.until > time.monotonic()}

    async def posing_as(self, host: str) -> ssl.SSLContext:
        """A server's context that refuses a client which names any other host."""
        signer = await self._current_signer()
        if host not in signer.contexts:
            if len(signer.contexts) >= HOSTS_KEPT:
                del signer.contexts[next(iter(signer.contexts))]
            context = signer.contexts[host] = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            leaf = certificates.for_host(signer.issuer, host, signer.holder.public)
            signer.holder.load(context, leaf, signer.certificate)
            context.set_alpn_protocols(["http/1.1"])
            context.sni_callback = lambda _, name, __: _unless_named(host, name)
        return signer.contexts[host]

    async def _current_signer(self) -> _Signer:
        if self._signer and _has_left(self._signer, 1 / 2):
            return self._signer
        async with self._asking:
            if self._signer and _has_left(self._signer, 1 / 2):
                return self._signer
            await self._share.spend("credentials")
            key = certificates.new_key()
            public = key.public_key().public_bytes(
                certificates.PEM, PublicFormat.SubjectPublicKeyInfo
            )
            try:
                answer = await self._ask(
                    m.WantIntermediate(owner=self._owner(), key=public.decode())
                )
            except Refusal:
                if self._signer and _has_left(self._signer, 1 / 60):
                    return self._signer
                raise
            made = x509.load_pem_x509_certificate(
                m.expect(m.Certified, answer).certificate.encode()
            )
            issuer = certificates.Issuer(made.subject, key)
            self._signer = _Signer(issuer, made, certificates.Keyholder(), {})
            return self._signer

    def _owner(self) -> m.Owner:
        session = self._session
        session.check()
        proof = session.prove(m.CREDENTIALS_CHALLENGE)
        return m.Owner(
            workspace=session.workspace, sandbox=session.sandbox, epoch=session.epoch, proof=proof
        )

    async def _ask(self, request: m.Message) -> m.Message:
        return await ask(identity_of(self._session.key), self._service, request)


def _has_left(signer: _Signer, share: float) -> bool:
    left = signer.certificate.not_valid_after_utc - datetime.now(UTC)
    return left > share * certificates.INTERMEDIATE_LIFE


def _unless_named(host: str, name: str | None) -> int | None:
    agrees = name is None or name.lower().removesuffix(".") == host
    return None if agrees else ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
