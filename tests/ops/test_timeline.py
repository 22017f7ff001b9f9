"""The timeline page in Chromium. Screenshots are left in build/screenshots."""

import re
import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

from coordinator import PublicKey
from coordinator.chaos.report import Report
from coordinator.chaos.simulation.run import simulate
from coordinator.engine.log.chain import Chain
from coordinator.ops.audit.entries import Filter
from coordinator.ops.audit.scan import LogScan
from coordinator.ops.audit.timeline import TimelineListener
from coordinator.ops.timeline import Bar, Table, Timeline, render
from coordinator.transport.ports import Record
from tests.real.test_page import QUIET, SHOTS

pytestmark = pytest.mark.browser

SCREENSHOT_SEED = 32
HOSTILE = "</script><img/src=x/onerror=alert(1)>$data"


@asynccontextmanager
async def opened(path):
    """The page must make no request but its own, and raise no error."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=QUIET
        )
        page, problems = await browser.new_page(viewport={"width": 1280, "height": 900}), []
        page.on("request", lambda request: request.url == path.as_uri() or problems.append(request))
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("console", lambda message: message.type == "error" and problems.append(message))
        await page.goto(path.as_uri())
        yield page
        assert problems == []


async def test_a_chaos_report_zooms_filters_and_names_what_is_under_the_pointer(tmp_path):
    # It needs a session that is still running, and whose name is not a part of another's.
    for history, met in map(simulate, range(20)):
        report, boxes = Report.of(history, "again", met), {span.sandbox for span in history.spans}
        running = (span for span in history.spans if not span.closed)
        last = next((s for s in running if sum(str(s.sandbox) in str(b) for b in boxes) == 1), None)
        if last and report.verdict == "passed":
            break
    (path := tmp_path / "report.html").write_text(render(report.page("A seed", history)))
    async with opened(path) as page:
        showing = page.locator("#showing")
        await expect(page.locator("#summary")).to_contain_text("Passed: 0 violations")
        await expect(page.locator("#tables")).to_contain_text("p50p95p99")
        await expect(showing).to_contain_text(f"{len(boxes)} lanes")
        await page.screenshot(path=SHOTS / "chaos-report.png", full_page=True)

        whole = await showing.text_content()
        await page.click("#closer")
        await expect(showing).not_to_have_text(whole)
        await page.click("#whole")
        await expect(showing).to_have_text(whole)

        await page.select_option("#lanes", "replica")
        await page.screenshot(path=SHOTS / "chaos-report-by-replica.png")
        await page.select_option("#lanes", "sandbox")
        await page.fill("#filter", str(last.sandbox))
        await expect(showing).to_contain_text("1 lane,")
        size = await page.locator("#chart").bounding_box()
        await page.hover("#chart", position={"x": size["width"] - 8, "y": size["height"] - 10})
        named = f"{last.sandbox}: active on {last.replica_name} at epoch {last.epoch}"
        await expect(page.locator("#detail")).to_contain_text(named)


@pytest.mark.parametrize("bars", [[], [Bar(HOSTILE, "active", 0, 1, HOSTILE, 1)]])
async def test_text_stays_text_and_an_empty_timeline_opens(tmp_path, bars):
    timeline = Timeline(HOSTILE, HOSTILE, bars, tables=[Table(HOSTILE, [HOSTILE], [[HOSTILE]])])
    (path := tmp_path / "page.html").write_text(render(timeline))
    async with opened(path) as page:
        for place in ("h1", "#summary", "h2", "th", "td"):
            await expect(page.locator(place)).to_have_text(HOSTILE)
        await expect(page.locator("#showing")).to_contain_text("1 lane" if bars else "Nothing")


async def test_an_audit_timeline_shows_clock_times_and_what_the_log_did(tmp_path):
    history, _ = simulate(SCREENSHOT_SEED)
    scan, listener = (
        LogScan(lambda: Chain("default", 0, PublicKey(history.root))),
        TimelineListener(Filter()),
    )
    scan.listener = listener
    scan.read_all(Record(offset, None, data) for offset, data, _ in history.log)
    (path := tmp_path / "timeline.html").write_text(render(listener.timeline(None)))
    async with opened(path) as page:
        await expect(page.locator("#showing")).to_contain_text("2027-01-15 08:00:0")
        await expect(page.locator("#legend .band")).to_be_hidden()
        await page.locator("section").screenshot(path=SHOTS / "audit-timeline.png")
        await page.fill("#filter", str(history.spans[0].sandbox))
        await page.hover("#chart", position={"x": 262, "y": 32})
        await expect(page.locator("#detail")).to_contain_text(re.compile(r"box-\d+: .*2027-01-15"))
