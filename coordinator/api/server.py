"""Serve the API with uvicorn."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn

from coordinator import addresses
from coordinator.api.app import build
from coordinator.api.service import ApiService
from coordinator.config import ApiSettings
from coordinator.errors import InvalidInput
from coordinator.tasks import background
from coordinator.transport.security import present

MAX_CONNECTIONS = 4096
STOP_S = 5


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the caller handles them


async def serve(
    service: ApiService,
    settings: ApiSettings,
    stop: asyncio.Event,
    listening: Callable[[str], object],
) -> None:
    # load the certificate here, for a clear error
    present(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), settings, "api")
    address, scheme = settings.listen, "https" if settings.cert_file else "http"
    host, _, port = address.rpartition(":")
    try:
        listener = addresses.listener(host.strip("[]"), int(port))
    except OSError as error:
        raise InvalidInput(f"api.listen: cannot use {address}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        build(service),
        lifespan="off",
        http="h11",  # uvicorn prefers httptools, which accepts headers of any size
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        limit_concurrency=MAX_CONNECTIONS,
        ssl_certfile=settings.cert_file,
        ssl_keyfile=settings.key_file,
        timeout_graceful_shutdown=STOP_S,
    )
    server = _Server(config)

    async def stop_when_asked() -> None:
        await stop.wait()
        service.closing = server.should_exit = True

    with listener:
        async with service.running(), background(stop_when_asked()):
            listening(f"{scheme}://{host}:{listener.getsockname()[1]}")
            await server.serve([listener])
