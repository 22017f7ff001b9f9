"""Serve secrets and intermediate certificates to the current owner of a sandbox.

The service answers only the replica that the log names as the active owner, at the current epoch,
on a connection that is bound to that replica's key. What it gives is for that sandbox alone, and is
short-lived. Its files are read for each request, so a change needs no restart and a mistake fails
closed.
"""

import asyncio
import re
from bisect import bisect_left
from collections import Counter
from contextlib import AbstractAsyncContextManager, suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import assert_never

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from pydantic import ValidationError

from coordinator import (
    Fenced,
    InvalidInput,
    PublicKey,
    SandboxStatus,
    SigningKey,
    Unavailable,
    Verifier,
)
from coordinator.files import read_text
from coordinator.proxy import certificates
from coordinator.proxy.aws import AwsCredentials
from coordinator.proxy.credentials.providers import Providers, fill
from coordinator.proxy.credentials.roots import Roots
from coordinator.proxy.credentials.token_exchange import check_svid, exchange
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.parser_pool import ParserPool
from coordinator.proxy.policy.hosts import MAX_HOST_CHARS, Destination, canonical_host
from coordinator.proxy.policy.rules import Policy
from coordinator.proxy.policy.targets import Target
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.identity import TlsIdentity
from coordinator.proxy.wire.sockets import listening
from coordinator.proxy.wire.streams import MessageStream, Stream, log
from coordinator.proxy.wire.tls import HANDSHAKE_S

MAX_CONNECTIONS = 512
MAX_IN_FLIGHT_PER_WORKSPACE = 64
POLICIES_KEPT = 256
MAX_PLACEHOLDERS = 256
HOSTS_PER_INTERMEDIATE = 64
"""With names of any length, this keeps a handshake under the 32 KiB that Java accepts."""
_UNSAFE = re.compile(r"[\r\n\0]")


class CredentialService:
    def __init__(self, verifier: Verifier, key: SigningKey, providers: Path, roots: Path) -> None:
        self._verifier, self._identity = verifier, TlsIdentity(key)
        self._file, self._roots = providers, roots
        self._in_flight = Counter[str]()
        self._hosts = ParserPool(_intercepted, POLICIES_KEPT)
        self._providers()
        Roots.read(roots)

    def listening(self, address: Destination) -> AbstractAsyncContextManager[None]:
        return listening(address, self._serve, MAX_CONNECTIONS)

    async def _serve(self, socket: Stream) -> None:
        stream, peer = await self._identity.answer(socket)
        messages = MessageStream(stream)
        while True:
            async with asyncio.timeout(HANDSHAKE_S):
                request = await messages.receive()
            if not isinstance(request, m.ServiceRequest):
                return
            await messages.send(answer := await self._answer_or_decline(request, peer))
            if isinstance(answer, m.Declined):  # so that a stranger cannot keep the connection
                return

    async def _answer_or_decline(
        self, request: m.ServiceRequest, peer: PublicKey
    ) -> m.ProxyMessage:
        owner = request.owner
        about = peer.id, owner.workspace[:256], owner.sandbox[:256], owner.epoch
        try:
            answer = await self._answer(request, peer)
        except ProxyError as error:
            log.warning("refused %s for %r/%r at epoch %d: %r", *about, error.detail[:1024])
            answer = m.Declined(code=error.code, detail=error.detail[:1024])
        except InvalidInput as error:  # the operator's mistake, whose details are not for tenants
            log.error("cannot answer %s for %r/%r at epoch %d: %s", *about, error)
            answer = m.Declined(detail="the credential service's log says why it cannot answer")
        return answer

    async def _answer(self, request: m.ServiceRequest, peer: PublicKey) -> m.ProxyMessage:
        workspace = request.owner.workspace
        status = await self._authorize(request.owner, peer)
        if self._in_flight[workspace] >= MAX_IN_FLIGHT_PER_WORKSPACE:
            why = "the workspace has too many credential requests waiting"
            raise ProxyError("limit_reached", why)
        self._in_flight[workspace] += 1
        try:
            match request:
                case m.SecretRequest():
                    return await self._secret(request, peer, status.labels)
                case m.IntermediateRequest():
                    return await self._intermediate(request, peer)
                case m.EnvironmentRequest():
                    return self._environment(request.owner, status.labels)
                case m.CallerRequest():
                    if not self._verifier.speaks_for(request.key, workspace):
                        why = "the caller's key may not act for this workspace"
                        raise ProxyError("policy_denied", why)
                    return m.Connected()
                case _:
                    assert_never(request)
        finally:
            self._in_flight[workspace] -= 1

    async def _authorize(self, owner: m.OwnerProof, peer: PublicKey) -> SandboxStatus:
        try:
            status = await self._verifier.verify(
                owner.sandbox,
                workspace=owner.workspace,
                epoch=owner.epoch,
                challenge=m.CREDENTIALS_CHALLENGE,
                proof=owner.proof,
            )
            if status.owner_id != peer.id:
                raise Fenced("the connection is not the owner's")
        except (Fenced, InvalidInput) as error:
            raise ProxyError("no_owner", f"not the current owner: {error}") from None
        except Unavailable:
            raise ProxyError("credential_unavailable", "the owner cannot be verified now") from None
        return status

    async def _secret(
        self, request: m.SecretRequest, peer: PublicKey, labels: dict[str, str]
    ) -> m.SecretResponse:
        providers, folder = self._providers(), self._file.parent
        who = request.owner.workspace, request.owner.sandbox
        try:
            destination, target = Destination.parse(request.destination), Target(request.path)
        except ValueError:
            why = "the destination or the path is malformed"
            raise ProxyError("malformed_request", why) from None
        name, endpoint = providers.choose(
            *who, request.key, destination, request.tls, target, labels, request.provider
        )
        provider, life_s = providers.providers[name], providers.life_seconds
        if provider.exchange is not None and providers.spiffe is not None:
            svid = check_svid(request.svid, providers.spiffe, folder, *who)
            token = await exchange(svid, provider.exchange, folder)
            secret, life_s = token.access_token, min(life_s, (token.expires_in or life_s) * 0.9)
            # The owner or the labels may have changed meanwhile.
            if not provider.serves(*who, (await self._authorize(request.owner, peer)).labels):
                raise ProxyError("credential_unavailable", "the sandbox's labels have changed")
        elif provider.aws is not None:
            secret = _aws_credentials(folder / fill(provider.aws, *who))
        else:
            file = folder / fill(provider.file or "", *who)
            secret = read_text(file, m.MAX_TOKEN_CHARS, "the secret").strip()
        if not secret or len(secret) > m.MAX_TOKEN_CHARS or _UNSAFE.search(secret):
            why = "the secret is empty, too long, or not one line"
            raise ProxyError("credential_unavailable", why)
        about = name, peer.id, *who, request.owner.epoch, destination
        log.info("lent %r to %s for %r/%r at epoch %d, for %s", *about)
        places = provider.placeholder_in
        return m.SecretResponse(
            secret=secret,
            life_s=life_s,
            path=endpoint.path,
            headers=places.headers,
            in_path=places.path,
            in_query=places.query,
            in_body=places.body,
            provider=name,
            labels=dict(provider.labels),
        )

    async def _intermediate(
        self, request: m.IntermediateRequest, peer: PublicKey
    ) -> m.IntermediateResponse:
        owner = request.owner
        try:
            key = load_pem_public_key(request.key.encode())
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, ec.EllipticCurvePublicKey):
            why = "an intermediate's key must be an elliptic-curve key"
            raise ProxyError("malformed_request", why)
        document = self._verifier.policy(owner.sandbox, workspace=owner.workspace)
        hosts, any_host = await self._hosts.load(owner.workspace, document or b"")
        if request.host is not None:
            hosts = _group_of(request.host, hosts, any_host)
        issuer = Roots.read(self._roots).signing(datetime.now(UTC)).issuer()
        made = certificates.intermediate(issuer, f"replica {peer.id}", key, hosts)
        return m.IntermediateResponse(certificate=made.public_bytes(certificates.PEM).decode())

    def _environment(self, owner: m.OwnerProof, labels: dict[str, str]) -> m.Environment:
        providers = self._providers().providers.values()
        own = (each for each in providers if each.serves(owner.workspace, owner.sandbox, labels))
        keys = sorted({each.key for each in own} - {m.AWS_KEY})
        if len(keys) > MAX_PLACEHOLDERS:
            why = f"the sandbox has providers of over {MAX_PLACEHOLDERS} keys"
            raise ProxyError("credential_unavailable", why)
        roots = "".join(each.certificate for each in Roots.read(self._roots).roots)
        return m.Environment(roots=roots, keys=tuple(keys))

    def _providers(self) -> Providers:
        try:
            found = self._file.stat()
        except OSError as error:
            raise InvalidInput(f"cannot read {self._file}: {error.strerror}") from None
        return _read_providers(self._file, (found.st_ino, found.st_mtime_ns, found.st_size))


@lru_cache(1)
def _read_providers(file: Path, _version: object) -> Providers:
    """Parse the file. `_version` is only there to be part of the cache's key."""
    return Providers.read(file)


def _aws_credentials(file: Path) -> str:
    text = read_text(file, m.MAX_TOKEN_CHARS, "the AWS credentials")
    try:
        return AwsCredentials.model_validate_json(text).model_dump_json(by_alias=True)
    except ValidationError:
        raise InvalidInput(f"{file} must be JSON with AccessKeyId and SecretAccessKey") from None


def _intercepted(document: bytes) -> tuple[list[str], bool]:
    policy = Policy(document, "the sandbox's policy", ignore_binaries=True)
    return sorted(policy.intercepted), policy.intercepts_any_host


def _group_of(host: str, hosts: list[str], any_host: bool) -> list[str]:
    """Return the group of a policy's sorted hosts whose intermediate can sign for `host`."""
    for name in certificates.covering(host) if len(host) <= MAX_HOST_CHARS else ():
        if hosts[(at := bisect_left(hosts, name)) : at + 1] == [name]:
            first = at - at % HOSTS_PER_INTERMEDIATE
            return hosts[first : first + HOSTS_PER_INTERMEDIATE]
    with suppress(ValueError):
        if any_host:
            return [canonical_host(host)]
    raise ProxyError("credential_unavailable", f"the sandbox's policy does not intercept {host}")
