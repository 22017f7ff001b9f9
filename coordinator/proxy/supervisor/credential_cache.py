"""Fetch secrets and intermediates from the credential service, and cache them until a revision."""

import asyncio
import ssl
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

from cachetools import LRUCache
from cryptography import x509
from cryptography.hazmat.primitives.serialization import PublicFormat

from coordinator import PublicKey, Session
from coordinator.proxy import certificates
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.globs import StepBudget
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.patterns import scope_of
from coordinator.proxy.policy.targets import Target
from coordinator.proxy.supervisor.guarded import Gate
from coordinator.proxy.supervisor.service_client import ServiceClient
from coordinator.proxy.supervisor.throttle import Throttle
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.streams import log

RETRY_DELAYS_S = (0.01, 0.02, 0.05, 0.1, 0.2, *[0.5] * 20)
SECRETS_KEPT = 64
HOSTS_KEPT = 32
INTERMEDIATES_KEPT = 128


class _CachedSecret(NamedTuple):
    answer: m.SecretResponse
    until: float


class _Intermediate(NamedTuple):
    certificate: x509.Certificate
    hosts: frozenset[str]

    def has_left(self, fraction: float) -> bool:
        left = self.certificate.not_valid_after_utc - datetime.now(UTC)
        return left > fraction * certificates.INTERMEDIATE_LIFE


class CredentialCache:
    def __init__(
        self,
        session: Session,
        service: ServiceClient,
        throttle: Throttle,
        gate: Gate,
        svid: Callable[[], str | None],
    ) -> None:
        self._session, self._service, self._throttle, self._svid = session, service, throttle, svid
        self._gate = gate
        self._secrets: dict[tuple[str, Destination, bool, str | None], _CachedSecret] = {}
        self._intermediates: list[_Intermediate] = []
        self._contexts = LRUCache[str, tuple[_Intermediate, ssl.SSLContext]](HOSTS_KEPT)
        self._fetching = asyncio.Lock()

    async def secret(
        self, key: str, destination: Destination, tls: bool, target: Target, only: str | None
    ) -> m.SecretResponse:
        """Return the secret for one request, or raise `ProxyError`. `only` names its provider."""
        subject = key, destination, tls, only

        if answer := _usable(self._secrets.get(subject), target):
            return answer
        async with self._fetching:
            if not (answer := _usable(self._secrets.get(subject), target)):
                await self._throttle.spend("credentials")
                requested_at, where = time.monotonic(), str(destination)
                request = m.SecretRequest(
                    owner=self._owner(),
                    key=key,
                    destination=where,
                    tls=tls,
                    path=target.path,
                    svid=self._svid(),
                    provider=only,
                )
                answer = m.expect(m.SecretResponse, await self._call(request))
                if only not in (None, answer.provider):
                    raise ProxyError("credential_unavailable", "the credential service is too old")
                if len(self._secrets) >= SECRETS_KEPT:
                    del self._secrets[next(iter(self._secrets))]
                self._secrets[subject] = _CachedSecret(answer, requested_at + answer.life_s)
                # An older service checks one reading of the path, and the upstream may use another.
                if not _covers_path(answer, target):
                    why = f"{key} is not bound to {destination}{target.path}"
                    raise ProxyError("credential_endpoint_mismatch", why)
        return answer

    def forget_expired(self) -> None:
        if self._secrets:
            now = time.monotonic()
            self._secrets = {key: each for key, each in self._secrets.items() if now < each.until}

    async def server_tls_context(self, host: str) -> ssl.SSLContext:
        """Return a TLS context with a certificate for `host`, which refuses any other SNI."""
        intermediate = await self._intermediate_for(host)
        signed_by, context = self._contexts.get(host, (None, None))
        if context is None or signed_by is not intermediate:
            issuer = certificates.Issuer(intermediate.certificate.subject, self._signing_key)
            leaf = certificates.for_host(issuer, host, self._leaf_key.public)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._leaf_key.load(context, leaf, intermediate.certificate)
            context.num_tickets = 1
            context.set_alpn_protocols(["h2", "http/1.1"])
            context.sni_callback = lambda _, name, __: _check_sni(host, name)
        self._contexts[host] = intermediate, context
        return context

    @cached_property
    def _signing_key(self) -> certificates.PrivateKey:
        return certificates.new_key()

    @cached_property
    def _leaf_key(self) -> certificates.TlsKey:
        return certificates.TlsKey()

    async def _intermediate_for(self, host: str) -> _Intermediate:
        """Renew an intermediate at half of its life, but keep using it if the service is down."""
        if cached := self._cached_for(host, 1 / 2):
            return cached
        async with self._fetching:
            if cached := self._cached_for(host, 1 / 2):
                return cached
            await self._throttle.spend("credentials")
            public = self._signing_key.public_key()
            key = public.public_bytes(certificates.PEM, PublicFormat.SubjectPublicKeyInfo)
            request = m.IntermediateRequest(owner=self._owner(), key=key.decode(), host=host)
            try:
                answer = m.expect(m.IntermediateResponse, await self._call(request))
            except ProxyError as error:
                log.warning("%r got no certificate for %s: %s", self._session, host, error.detail)
                if cached := self._cached_for(host, 1 / 60):
                    return cached
                raise
            made = x509.load_pem_x509_certificate(answer.certificate.encode())
            fresh = _Intermediate(made, certificates.permitted_hosts(made))
            others = [each for each in self._intermediates if each.hosts != fresh.hosts]
            self._intermediates = [fresh, *others][:INTERMEDIATES_KEPT]
            return fresh

    def _cached_for(self, host: str, fraction_left: float) -> _Intermediate | None:
        names = certificates.covering(host)
        covering = (each for each in self._intermediates if not each.hosts.isdisjoint(names))
        return next((each for each in covering if each.has_left(fraction_left)), None)

    async def require_caller(self, key: PublicKey) -> None:
        """Raise `ProxyError` unless the holder of `key` may connect into the sandbox."""
        m.expect(m.Connected, await self._call(m.CallerRequest(owner=self._owner(), key=key.id)))

    async def environment(self) -> m.Environment:
        await self._throttle.spend("credentials")
        return m.expect(m.Environment, await self._call(m.EnvironmentRequest(owner=self._owner())))

    def _owner(self) -> m.OwnerProof:
        session = self._session
        proof = session.prove(m.CREDENTIALS_CHALLENGE)
        return m.OwnerProof(
            workspace=session.workspace, sandbox=session.sandbox, epoch=session.epoch, proof=proof
        )

    async def _call(self, request: m.ProxyMessage) -> m.ProxyMessage:
        """The service refuses an owner from a revision until the log has its acknowledgement."""
        delays_s = iter(RETRY_DELAYS_S)
        while True:
            await self._gate.wait()
            try:
                return await self._service.call(self._session.key, request)
            except ProxyError as error:
                if error.code != "no_owner" or (delay_s := next(delays_s, None)) is None:
                    raise
            await asyncio.sleep(delay_s)


def _usable(found: _CachedSecret | None, target: Target) -> m.SecretResponse | None:
    if found is not None and time.monotonic() < found.until and _covers_path(found.answer, target):
        return found.answer
    return None


def _covers_path(answer: m.SecretResponse, target: Target) -> bool:
    return not answer.path or scope_of(answer.path).contains(target, StepBudget())


def _check_sni(host: str, name: str | None) -> int | None:
    agrees = name is None or name.lower().removesuffix(".") == host
    return None if agrees else ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
