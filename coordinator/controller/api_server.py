"""Calls to the Kubernetes API server. The client library supplies its address, TLS and tokens."""

import asyncio
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self, TypeVar

import aiohttp
import msgspec
import yaml
from kubernetes_asyncio import config
from kubernetes_asyncio.client import ApiClient, Configuration

from coordinator.controller.decoding import decode
from coordinator.controller.objects import Object
from coordinator.errors import InvalidInput
from coordinator.protocol.codec import printable
from coordinator.telemetry.instrumentation import meter

T = TypeVar("T", bound=Object)

CALL_S = 30
CONNECTIONS, CALLS_AT_ONCE = 96, 32
"""The other connections are for watches, and for the webhook, whose calls must not wait."""

_requests = meter.create_counter(
    "coordinator.controller.api_requests", description="Requests to the Kubernetes API server"
)


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        """A status of 0 means that no answer came."""
        super().__init__(printable(message)[:512])
        self.status = status


class _Failure(msgspec.Struct):
    message: str = ""


class ApiServer:
    def __init__(self, client: ApiClient, slots: int) -> None:
        self._client, self._slots = client, asyncio.Semaphore(slots)

    @classmethod
    @asynccontextmanager
    async def connect(cls, kubeconfig: Path | None) -> AsyncIterator[Self]:
        """With no file it uses its pod's account, and never kubectl's current cluster."""
        settings = Configuration()
        settings.connection_pool_maxsize = CONNECTIONS
        settings.trust_env = False  # or each call looks for a proxy and a .netrc, on two threads
        try:
            if kubeconfig is None:
                config.load_incluster_config(client_configuration=settings)
            else:
                await config.load_kube_config(str(kubeconfig), client_configuration=settings)
            # Many clusters' certificates lack extensions that Python 3.13 demands.
            settings.disable_strict_ssl_verification = True
            client = ApiClient(settings)
        except (config.ConfigException, yaml.YAMLError, ssl.SSLError) as error:
            why = "it is not YAML" if isinstance(error, yaml.YAMLError) else error
            source = kubeconfig or "this pod's account; outside a cluster, give --kubeconfig"
            raise InvalidInput(f"cannot use {source}: {why}") from None
        async with client:
            yield cls(client, CALLS_AT_ONCE)

    def with_its_own_queue(self) -> "ApiServer":
        return ApiServer(self._client, CALLS_AT_ONCE)

    async def call(
        self, method: str, path: str, body: object = None, query: Mapping[str, object] = {}
    ) -> bytes:
        async with self._slots, self._open(method, path, body, query, CALL_S) as response:
            return await response.read()

    async def lines(
        self, path: str, query: Mapping[str, object], seconds: float
    ) -> AsyncGenerator[bytes, None]:
        async with self._open("GET", path, None, query, seconds) as response:
            rest = bytearray()
            async for chunk in response.content.iter_any():  # its own lines are limited in length
                *ends, start = chunk.split(b"\n")
                for end in ends:
                    yield bytes(rest + end)
                    rest.clear()
                rest += start

    async def get(self, kind: type[T], namespace: str, name: str) -> T | None:
        with ignoring(HTTPStatus.NOT_FOUND):
            return decode(await self.call("GET", kind.path(namespace, name)), kind)
        return None

    async def patch(self, old: T, changes: dict[str, Any], part: str = "") -> T:
        """Merge changes into an object, unless it has changed since it was read."""
        own = old.metadata
        guard = {"uid": own.uid, "resourceVersion": own.resource_version}
        body = changes | {"metadata": changes.get("metadata", {}) | guard}
        answer = await self.call("PATCH", old.path(own.namespace, own.name) + part, body)
        return decode(answer, type(old))

    async def write(self, kind: type[T], old: T | None, content: dict[str, Any]) -> T:
        """Create an object, or replace the version that was read."""
        own = content["metadata"] | ({"resourceVersion": str(old.version)} if old else {})
        body = content | {"apiVersion": kind.API_VERSION, "kind": kind.KIND, "metadata": own}
        path = kind.path(own["namespace"], own["name"] if old else "")
        return decode(await self.call("PUT" if old else "POST", path, body), kind)

    @asynccontextmanager
    async def _open(
        self, method: str, path: str, body: object, query: Mapping[str, object], seconds: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        form = "application/merge-patch+json" if method == "PATCH" else "application/json"
        _requests.add(1, {"method": method})
        try:
            response: Any = await self._client.call_api(
                path,
                method,
                query_params=list(query.items()),
                header_params={"Accept": "application/json", "Content-Type": form},
                body=msgspec.to_builtins(body),
                auth_settings=["BearerToken"],
                _preload_content=False,
                _request_timeout=seconds,
            )
            async with response:
                if not response.ok:
                    raise ApiError(response.status, _cause(await response.read(), response.status))
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(0, f"the API server does not answer: {error!s}") from None


def _cause(answer: bytes, status: int) -> str:
    try:
        return msgspec.json.decode(answer, type=_Failure).message
    except msgspec.DecodeError:
        return f"the API server answered {status}"


@contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise
