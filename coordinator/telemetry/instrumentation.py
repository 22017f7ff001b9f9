"""Traces and counters for the SDKs. They do nothing until an application sets up OpenTelemetry."""

from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

tracer = trace.get_tracer("coordinator")
meter = metrics.get_meter("coordinator")

fenced_attempts = meter.create_counter(
    "coordinator.fenced_attempts", description="Acts refused for a stale epoch or a lapsed lease"
)

_propagator = TraceContextTextMapPropagator()


def tracing() -> bool:
    """Return whether tracing is set up. Even a no-op span costs as much as the rest of a call."""
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def traceparent(span: trace.Span) -> str | None:
    carrier: dict[str, str] = {}
    _propagator.inject(carrier, trace.set_span_in_context(span))
    return carrier.get("traceparent")


def parent(header: str | None) -> Context:
    """Return the trace context that a W3C `traceparent` header names."""
    return _propagator.extract({"traceparent": header} if header else {})
