"""The operator's page in Chromium. Screenshots are left in build/screenshots.

`PAGE_SANDBOXES=100000 make test-browser` runs it at full size.
"""

import asyncio
import os
import shutil
from statistics import median

import pytest
from playwright.async_api import async_playwright, expect

from coordinator.dev.local.processes import terminate
from tests.sdk.test_cellfile import EXAMPLE
from tests.test_docs import ROOT

pytestmark = [pytest.mark.browser, pytest.mark.timeout(600)]

SANDBOXES = int(os.environ.get("PAGE_SANDBOXES", "2000"))
SHOTS = ROOT / "build" / "screenshots"
HOSTILE = "<img/src=x/onerror=alert(1)>&é#?"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


async def test_the_page_follows_the_cell_and_leads_to_one_sandbox(deploy):
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on PATH"
    expect.set_options(timeout=60_000)
    async with deploy(lease_ms=30_000) as cell, async_playwright() as playwright:
        await cell.operator.apply(EXAMPLE)
        for name, domain in (("alpha", "zone-a"), ("bravo", "zone-b")):
            await cell.start_replica(name, "--domain", domain, "--capacity", "400")
        await cell.authority.admit(HOSTILE)
        for start in range(1, SANDBOXES, 4000):
            numbers = range(start, min(start + 4000, SANDBOXES))
            await asyncio.gather(*(cell.authority.admit(f"box-{number:05}") for number in numbers))
        url = await cell.start_api()

        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        credentials = {"username": "", "password": cell.token("operator")}
        page = await (await browser.new_context(http_credentials=credentials)).new_page()
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", complaints.append)
        page.on("dialog", complaints.append)
        page.on("console", lambda message: message.type == "error" and complaints.append(message))
        await page.goto(url)

        await expect(page.locator("#phases")).to_contain_text(f"pending{SANDBOXES - 800:,}")
        await expect(page.locator("#waiting")).to_contain_text(f"for capacity{SANDBOXES - 800:,}")
        await expect(page.locator("#pools")).to_contain_text("degraded")
        await expect(page.locator("#replicas tbody tr").first).to_contain_text("400 of 400")
        assert await page.locator("*").count() < 1500
        await page.screenshot(path=SHOTS / "cell.png", full_page=True)

        await page.get_by_role("searchbox").fill("box-0199")
        await expect(page.locator("#matches tbody tr")).to_have_count(10)
        await page.get_by_role("searchbox").fill(HOSTILE[:6])
        await expect(page.locator("#matches a")).to_have_text([HOSTILE])
        await page.locator("#matches a").click()
        await expect(page.locator("#sandbox")).to_contain_text("Phaseactive")
        await cell.authority.suspend(HOSTILE)
        await expect(page.locator("#sandbox")).to_contain_text("Phasesuspended")
        await expect(page.locator("#history")).to_contain_text("session released")
        await page.screenshot(path=SHOTS / "sandbox.png")
        await page.set_viewport_size({"width": 390, "height": 800})
        await page.emulate_media(color_scheme="dark")
        assert await page.evaluate("document.documentElement.scrollWidth") <= 390
        await page.screenshot(path=SHOTS / "phone.png")
        assert (complaints, [x for x in requests if not x.startswith(url)]) == ([], [])

        timings = await page.evaluate(
            "performance.getEntriesByType('resource').map(e => e.toJSON())"
        )
        for route in ("overview", "events", "search"):
            taken = [entry["duration"] for entry in timings if f"/v1/{route}" in entry["name"]]
            print(f"{route}: median {median(taken):.0f} ms, longest {max(taken):.0f} ms")

        timeline = await page.context.new_page()
        timeline.on(
            "console", lambda message: message.type == "error" and complaints.append(message)
        )
        for link, lanes in (("#sandbox-timeline", "1 lane,"), ("header a", "801 lanes")):
            await timeline.goto(await page.locator(link).evaluate("link => link.href"))
            await expect(timeline.locator("#showing")).to_contain_text(lanes)
        await timeline.screenshot(path=SHOTS / "recent-timeline.png")
        assert complaints == []
        await timeline.close()

        terminate([cell.api], 0)
        await expect(page.get_by_role("status")).to_contain_text("Out of date")
        await browser.close()
