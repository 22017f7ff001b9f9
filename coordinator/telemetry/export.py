"""Set up OpenTelemetry for a process, and serve its /metrics, /healthz and /readyz."""

import logging
import os
import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from typing import Any

import requests
from aiohttp import web
from opentelemetry import metrics, trace
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from requests.adapters import HTTPAdapter

from coordinator.addresses import listener
from coordinator.config import TelemetrySettings
from coordinator.errors import InvalidInput
from coordinator.telemetry.logs import JsonFormatter
from coordinator.transport.security import relaxed

EXPORT_TIMEOUT_S = 2

Checks = dict[str, Callable[[], bool]]


class _RelaxedAdapter(HTTPAdapter):
    def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
        # The context trusts no CA yet. requests adds its own, or those of OTEL_*_CERTIFICATE.
        context = relaxed(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        super().init_poolmanager(*arguments, **options, ssl_context=context)


def _exporter_options(base_url: str, signal: str) -> dict[str, Any]:
    """Return an exporter's arguments, with a session that accepts the same certificates on every
    version of Python. If the user has named a credential provider, that makes the session."""
    prefix, session = "OTEL_PYTHON_EXPORTER_OTLP_HTTP", None
    providers = f"{prefix}_CREDENTIAL_PROVIDER", f"{prefix}_{signal.upper()}_CREDENTIAL_PROVIDER"
    if not any(map(os.environ.get, providers)):
        session = requests.Session()
        session.mount("https://", _RelaxedAdapter())
    endpoint = f"{base_url.rstrip('/')}/v1/{signal}"
    return {"endpoint": endpoint, "timeout": EXPORT_TIMEOUT_S, "session": session}


@contextmanager
def exporting(settings: TelemetrySettings, service: str, scraped: bool = False) -> Iterator[None]:
    """Export traces and metrics during the block. With `scraped`, collect for Prometheus too.

    OpenTelemetry's own OTEL_* variables, for sampling, headers and intervals, also apply.
    """
    resource = Resource.create({"service.name": f"coordinator-{service}"})
    readers: list[MetricReader] = [PrometheusMetricReader()] if scraped else []
    traces = TracerProvider(resource=resource, shutdown_on_exit=False)
    if settings.otlp_endpoint:
        spans = OTLPSpanExporter(**_exporter_options(settings.otlp_endpoint, "traces"))
        traces.add_span_processor(BatchSpanProcessor(spans))
        trace.set_tracer_provider(traces)
        pushed = OTLPMetricExporter(**_exporter_options(settings.otlp_endpoint, "metrics"))
        readers.append(PeriodicExportingMetricReader(pushed))
    meters = MeterProvider(readers, resource, shutdown_on_exit=False)
    if readers:
        metrics.set_meter_provider(meters)
    try:
        yield
    finally:
        traces.shutdown()
        meters.shutdown()


@asynccontextmanager
async def observed(settings: TelemetrySettings, service: str) -> AsyncIterator[Checks]:
    """Run a long-lived process's telemetry, and yield a dict for its readiness checks.

    /readyz succeeds once the dict has a check, and for as long as all of them pass.
    """
    if settings.log_format == "json":
        for handler in logging.getLogger().handlers:
            handler.setFormatter(JsonFormatter(service))
    checks: Checks = {}
    with exporting(settings, service, scraped=settings.listen is not None):
        async with _serving_probes(settings.listen, checks) if settings.listen else nullcontext():
            yield checks


@asynccontextmanager
async def _serving_probes(address: str, checks: Checks) -> AsyncIterator[None]:
    async def scrape(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def alive(_: web.Request) -> web.Response:
        return web.json_response({"ok": True})

    async def ready(_: web.Request) -> web.Response:
        results = {name: check() for name, check in checks.items()}
        ok = bool(results) and all(results.values())
        return web.json_response({"ok": ok, "checks": results}, status=200 if ok else 503)

    app = web.Application(client_max_size=1024)
    for path, handler in (("/metrics", scrape), ("/healthz", alive), ("/readyz", ready)):
        app.router.add_get(path, handler)
    runner, (host, _, port) = web.AppRunner(app, access_log=None), address.rpartition(":")
    await runner.setup()
    try:
        await web.SockSite(runner, listener(host.strip("[]"), int(port))).start()
    except OSError as error:
        raise InvalidInput(f"telemetry.listen: cannot use {address}: {error.strerror}") from None
    else:
        yield
    finally:
        await runner.cleanup()
