import json
import re
import signal
from contextlib import asynccontextmanager

import httpx
from aiohttp import web
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from coordinator.dev.local.processes import free_port
from tests.real.conftest import answers, until
from tests.test_docs import ROOT

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


@asynccontextmanager
async def collector():
    """An OTLP receiver. Yields its URL, the spans with their services, and the metrics' names."""
    spans, metrics = [], set()

    async def traces(request):
        for group in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            [name] = [
                a.value.string_value for a in group.resource.attributes if a.key == "service.name"
            ]
            spans.extend((name, span) for scope in group.scope_spans for span in scope.spans)
        return web.Response()

    async def readings(request):
        for group in ExportMetricsServiceRequest.FromString(await request.read()).resource_metrics:
            metrics.update(metric.name for scope in group.scope_metrics for metric in scope.metrics)
        return web.Response()

    app, port = web.Application(), free_port()
    app.add_routes([web.post("/v1/traces", traces), web.post("/v1/metrics", readings)])
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        yield f"http://127.0.0.1:{port}", spans, metrics
    finally:
        await runner.cleanup()


async def test_one_trace_runs_from_the_gateway_through_the_worker_to_the_activation(
    deploy, monkeypatch
):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "100")
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "500")
    async with collector() as (endpoint, spans, metrics), deploy(workers=0) as cell:
        cell.path.write_text(
            f'{cell.path.read_text()}\n[telemetry]\notlp_endpoint = "{endpoint}"\n'
        )
        await cell.add_worker()
        await cell.start_replica("a")
        url, token = await cell.start_api(), cell.token()
        headers = {"Authorization": f"Bearer {token}", "traceparent": f"00-{TRACE}-{'1' * 16}-01"}
        body = {"id": "box", "generation": "1", "pins": {"svid": "a-private-pin"}}
        async with httpx.AsyncClient(headers=headers, timeout=60) as http:
            await http.post(f"{url}/v1/workspaces/default/sandboxes", json=body)

        def lineage():
            ours = {s.span_id: (who, s) for who, s in spans if s.trace_id.hex() == TRACE}
            found = next(((who, s) for who, s in ours.values() if s.name == "activate"), None)
            names = []
            while found:
                names.append((found[0], found[1].name))
                found = ours.get(found[1].parent_span_id)
            return names if len(names) >= 3 else None

        assert (await until(lineage))[:3] == [
            ("coordinator-replica", "activate"),
            ("coordinator-worker", "decide admit"),
            ("coordinator-api", "admit"),
        ]
        await until(lambda: "coordinator.pool_saturation" in metrics)
        assert not any(secret in str(spans) for secret in (token, "a-private-pin"))


async def test_metrics_logs_and_readiness(deploy):
    async with deploy(workers=0, lease_ms=3000) as cell:
        plain, url = cell.path.read_text(), f"http://127.0.0.1:{(port := free_port())}"
        cell.path.write_text(f'{plain}\n[telemetry]\nlisten = {port}\nlog_format = "json"\n')
        worker = await cell.add_worker()
        cell.path.write_text(plain)
        await until(lambda: answers(f"{url}/readyz", 200))

        victim, _ = await cell.start_replica("a")
        await cell.authority.admit("tenants-own-id")
        await cell.active("tenants-own-id")
        successor = await cell.add_replica("b")
        victim.send(signal.SIGKILL)
        await cell.active("tenants-own-id", above=1)
        await until(successor.usable)
        table, handler_run = successor.sessions[0]._table, successor.sessions[0]._run
        await cell.authority.revoke("tenants-own-id", generation="1")
        await cell.authority.wait_for("tenants-own-id", "stopped")
        table.request_activation(handler_run, None)

        def scrape():
            families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
            found = [x for family in families for x in family.samples if "coordinator_" in x.name]
            return found if any("fenced" in sample.name for sample in found) else None

        samples = await until(scrape)
        values = {sample.name: sample.value for sample in samples}
        assert values["coordinator_recoveries_total"] == values["coordinator_leading"] == 1
        assert values["coordinator_freeze_time_seconds_sum"] >= 3
        assert values["coordinator_revocation_lag_seconds_count"] == 1
        labels = {label for sample in samples for label in sample.labels if "otel" not in label}
        assert labels == {"cell", "pool", "lane", "phase", "reason", "outcome", "by", "le"}
        page = (ROOT / "docs/reference/telemetry.md").read_text()
        documented = {
            line.split("`")[1] for line in page.splitlines() if line.startswith("| `coord")
        }
        families = {re.sub("_(sum|count|bucket)$", "", name) for name in values}
        assert families == documented
        for file in ("alerts.yaml", "dashboard.json"):
            text = (ROOT / "deploy" / "monitoring" / file).read_text()
            named = set(re.findall(r"coordinator_\w+", text))
            assert (named - set(values), len(named) > 5) == (set(), True)
            used = re.findall(r"(?<=by \()[^)]+|(?<=\$labels\.)\w+|(?<=\w\{)\w+", text)
            assert {label for group in used for label in group.split(", ")} <= labels

        [kafka] = cell.stack.running("kafka")
        kafka.send(signal.SIGSTOP)
        try:
            await until(lambda: answers(f"{url}/readyz", 503))
            assert answers(f"{url}/healthz", 200)
        finally:
            kafka.send(signal.SIGCONT)
        await until(lambda: answers(f"{url}/readyz", 200))
        lines = [json.loads(line) for line in worker.output().splitlines()]
        assert any(x.get("cell") == "default" and "leading" in x["message"] for x in lines)
