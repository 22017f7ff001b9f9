"""The admission webhook. While it is down, no pod that should be governed is created."""

import base64
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from coordinator.addresses import listener
from coordinator.controller import names, network
from coordinator.controller.api_server import ApiError
from coordinator.controller.cell import Cell
from coordinator.controller.cluster import Cluster
from coordinator.controller.injection import Json, RuntimeSettings, check_injected, inject
from coordinator.controller.objects import Metadata, Namespace, NetworkPolicy, NetworkPolicySpec
from coordinator.controller.shared_reads import SharedReads
from coordinator.errors import InvalidInput
from coordinator.protocol.values import SandboxKey
from coordinator.proxy.policy.hosts import Destination

MAX_REVIEW_BYTES = 7 * 1024 * 1024
"""A review holds up to two objects of 3 MiB."""


class _Request(msgspec.Struct, rename="camel"):
    uid: str
    namespace: str
    object: dict[str, Any]
    operation: str
    dry_run: bool = False


class _Review(msgspec.Struct):
    request: _Request


class Webhook:
    def __init__(
        self, cluster: Cluster, cell: Cell, settings: RuntimeSettings, deny: NetworkPolicySpec
    ) -> None:
        self._cluster, self._cell, self._settings, self._deny = cluster, cell, settings, deny
        self._api = cluster.api.with_its_own_queue()
        self._namespaces = SharedReads[str, Namespace | None](partial(self._api.get, Namespace, ""))
        self._closed = SharedReads(self._close_egress)

    @asynccontextmanager
    async def listening(self, address: Destination, tls: ssl.SSLContext) -> AsyncIterator[None]:
        app = web.Application(client_max_size=MAX_REVIEW_BYTES)
        app.router.add_post("/pods", partial(_review, self._govern_pod))
        app.router.add_post("/sandboxes", partial(_review, _pass_the_label_on))
        app.router.add_post("/labelled-pods", partial(_review, self._check_pod))
        await (runner := web.AppRunner(app, access_log=None)).setup()
        try:
            try:
                await web.SockSite(runner, listener(*address), ssl_context=tls).start()
            except OSError as error:
                raise InvalidInput(f"cannot listen on {address}: {error.strerror}") from None
            yield
        finally:
            await runner.cleanup()

    async def _govern_pod(self, request: _Request) -> Json:
        mode, key = await self._identify(request)
        inject(request.object, mode, key, [*map(str, self._cell.own_keys())], self._settings)
        if not request.dry_run:
            await self._closed.read(request.namespace)
        return request.object

    async def _check_pod(self, request: _Request) -> None:
        """The labels decide a pod's NetworkPolicy and its SPIFFE id, so they must be true."""
        if request.operation != "CREATE":  # it is asked only about a change to one of them
            own = f"{names.ROLE}, {names.WORKSPACE} and {names.SANDBOX}"
            raise InvalidInput(f"the labels {own} cannot be changed")
        _, key = await self._identify(request)
        check_injected(pod := request.object, key, self._settings)
        if name := network.opened_by(self._cluster, request.namespace, pod["metadata"]["labels"]):
            raise InvalidInput(network.opening(name))

    async def _identify(self, request: _Request) -> tuple[str, SandboxKey]:
        """The namespace is read afresh, because one of the same name may have replaced it."""
        own = msgspec.convert(request.object["metadata"], Metadata)
        sandbox = own.controller_of_kind("Sandbox")
        if sandbox and (namespace := await self._namespaces.read(request.namespace)):
            labels = namespace.metadata.labels | own.labels
            if names.RUNTIME in labels:
                return labels[names.RUNTIME], SandboxKey(namespace.metadata.uid, sandbox)
        raise InvalidInput("it is not the pod of a governed Sandbox")

    async def _close_egress(self, namespace: str) -> None:
        found = await self._api.get(NetworkPolicy, namespace, names.NETWORK_POLICY)
        await network.ensure(self._api, found, namespace, self._deny)


async def _pass_the_label_on(request: _Request) -> Json:
    """A pod gets only its template's labels, and a webhook can be limited only by a label."""
    template = request.object["spec"]["podTemplate"].setdefault("metadata", {})
    mode = request.object["metadata"]["labels"][names.RUNTIME]
    template.setdefault("labels", {})[names.RUNTIME] = mode
    return request.object


async def _review(
    judge: Callable[[_Request], Awaitable[Json | None]], http: web.Request
) -> web.Response:
    """`judge` returns the object if it has changed it."""
    try:
        request = msgspec.json.decode(await http.read(), type=_Review).request
    except (msgspec.DecodeError, RecursionError):
        raise web.HTTPBadRequest(text="the body must be an AdmissionReview") from None
    try:
        answer: Json = {"allowed": True}
        if new := await judge(request):
            patch = [
                {"op": "replace", "path": f"/{e}", "value": new[e]} for e in ("metadata", "spec")
            ]
            encoded = base64.b64encode(msgspec.json.encode(patch)).decode()
            answer |= {"patchType": "JSONPatch", "patch": encoded}
    except (InvalidInput, ApiError) as error:
        answer = {"allowed": False, "status": {"code": 403, "message": str(error)}}
    except (LookupError, TypeError, AttributeError, RecursionError, msgspec.ValidationError):
        answer = {"allowed": False, "status": {"code": 400, "message": "the object is malformed"}}
    kind = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
    return web.json_response(kind | {"response": answer | {"uid": request.uid}})
