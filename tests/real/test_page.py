"""The operator's page in Chromium. Screenshots are left in build/screenshots.

`PAGE_SANDBOXES=100000 make test-browser` runs the first test at full size.
"""

import asyncio
import base64
import os
import re
import shutil
import signal
from contextlib import asynccontextmanager
from statistics import median

import pytest
from playwright.async_api import async_playwright, expect

from coordinator.dev.local.processes import python, terminate
from tests.real.proxied import one_sandbox
from tests.real.secured import Secured
from tests.sdk.test_cellfile import EXAMPLE
from tests.test_docs import ROOT

pytestmark = [pytest.mark.browser, pytest.mark.timeout(600)]

SANDBOXES = int(os.environ.get("PAGE_SANDBOXES", "2000"))
SHOTS = ROOT / "build" / "screenshots"
HOSTILE = "<img/src=x/onerror=alert(1)>&é#?"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@asynccontextmanager
async def opened(url, token, **options):
    """The page must ask nothing of another server, and raise no error."""
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on PATH"
    expect.set_options(timeout=60_000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        credentials = {"username": "", "password": token}
        page = await (await browser.new_context(http_credentials=credentials, **options)).new_page()
        problems = []
        page.on("request", lambda request: request.url.startswith(url) or problems.append(request))
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("console", lambda said: "Security Policy" in said.text and problems.append(said))
        await page.goto(url)
        yield page
        await browser.close()
        assert problems == []


async def every_count_leads_to_that_many_sandboxes(page):
    links = page.locator("main a[href^='#view=sandboxes']", has_text=re.compile(r"^[\d,]+$"))
    counts = dict(await links.evaluate_all("all => all.map(a => [a.hash, a.textContent])"))
    assert len(counts) > 5
    for address, count in counts.items():
        await page.evaluate("address => location.hash = address", address)
        await expect(page.locator("#sandboxes small")).to_have_text(re.compile(f"(^| of ){count}$"))
        await page.go_back()


@pytest.mark.long
async def test_the_page_leads_from_each_count_to_one_sandbox(deploy):
    async with deploy(lease_ms=30_000) as cell:
        await cell.operator.apply(EXAMPLE)
        for name, domain in (("alpha", "zone-a"), ("bravo", "zone-b")):
            await cell.start_replica(name, "--domain", domain, "--capacity", "400")
        for name in (HOSTILE, ".", ".."):
            await cell.authority.admit(name)
        for start in range(3, SANDBOXES, 4000):
            numbers = range(start, min(start + 4000, SANDBOXES))
            await asyncio.gather(*(cell.authority.admit(f"box-{number:05}") for number in numbers))
        async with opened(await cell.start_api(), cell.token("operator")) as page:
            await expect(page.locator("#phases")).to_contain_text(f"{SANDBOXES - 800:,}reserved0")
            await expect(page.locator("#waiting")).to_contain_text(f"capacity{SANDBOXES - 800:,}")
            await expect(page.locator("#pools")).to_contain_text("degraded")
            await expect(page.locator("#replicas tbody tr").first).to_contain_text("400 of 400")
            assert await page.locator("*").count() < 1500
            await page.screenshot(path=SHOTS / "cell.png", full_page=True)
            await every_count_leads_to_that_many_sandboxes(page)
            await page.locator("#events a[href*='view=workspace']").first.click()
            await expect(page.locator("#details")).to_contain_text("Workspace default")
            await page.screenshot(path=SHOTS / "workspace.png")
            await every_count_leads_to_that_many_sandboxes(page)

            search, matches = page.get_by_role("searchbox"), page.locator("#sandboxes")
            await search.fill("box-001")
            await expect(matches.locator("small")).to_have_text("100")
            await search.fill("default/box-00")
            await expect(matches.locator("small")).to_have_text("100 of 997")
            await page.get_by_text("Next page").click()
            await expect(matches.locator("tbody a").first).to_have_text("box-00103")
            for name in (".", "..", HOSTILE):
                await search.fill(name)
                await expect(matches.locator("tbody a").first).to_have_text(name)
                await search.press("Enter")
                await expect(page.locator("#details h2")).to_have_text(f"Sandbox {name}timeline")

            await (admitted := page.locator("#history td", has_text="admitted")).select_text()
            await (owner := page.locator("#history a[href*='view=replica']").last).focus()
            await admitted.select_text()
            await cell.authority.suspend(HOSTILE)
            await expect(page.locator("#details")).to_contain_text("Phasesuspended")
            await expect(page.locator("#history")).to_contain_text("session released")
            assert await page.evaluate("getSelection().toString()") == "sandbox admitted"
            await expect(owner).to_be_focused()
            await page.screenshot(path=SHOTS / "sandbox.png")
            await page.set_viewport_size({"width": 390, "height": 800})
            await page.emulate_media(color_scheme="dark")
            assert await page.evaluate("document.documentElement.scrollWidth") <= 390
            await page.screenshot(path=SHOTS / "phone.png")

            timings = await page.evaluate(
                "performance.getEntriesByType('resource').map(e => e.toJSON())"
            )
            for route in ("overview", "events", "sandboxes", "history"):
                taken = [entry["duration"] for entry in timings if f"/v1/{route}" in entry["name"]]
                print(f"{route}: median {median(taken):.0f} ms, longest {max(taken):.0f} ms")

            for link, lanes in (
                ("#details h2 a", "1 lane,"),
                ("nav a[href=timeline]", "801 lanes"),
            ):
                await page.click(link)
                await expect(page.locator("#showing")).to_contain_text(lanes)
                await page.screenshot(path=SHOTS / "recent-timeline.png")
                await page.get_by_text("Back to the cell").click()


async def test_the_page_tells_the_truth_during_faults(deploy):
    async with deploy(lease_ms=4000) as cell:
        url = await cell.start_api()
        async with opened(url, cell.token("operator")) as page:
            await page.clock.set_system_time("2100-01-01")
            status = page.get_by_role("status")
            await expect(status).to_contain_text("Live")
            with cell.paused(*cell.workers):
                await expect(status).to_contain_text("The cell is down: no worker")
            await expect(status).to_contain_text("Live")

            alpha, _ = await cell.start_replica("alpha")
            await cell.authority.admit("box")
            await cell.active("box")
            alpha.send(signal.SIGKILL)
            await expect(page.locator("#replicas tbody")).to_contain_text(
                re.compile("expired|dead")
            )
            await expect(page.locator("#pools")).to_contain_text("no replica is available")
            await page.get_by_text("where they went").click()
            await expect(page.locator("#details")).to_contain_text("Lost")
            await expect(page.locator("#former")).to_contain_text("boxdefaultrecovering")
            await cell.start_replica("bravo")
            await expect(page.locator("#former")).to_contain_text(re.compile("active.*bravo"))
            await page.screenshot(path=SHOTS / "lost-replica.png", full_page=True)
            await page.locator("#former tbody a").first.click()
            await expect(page.locator("#history")).to_contain_text("That is all of it.")

            with cell.paused(*cell.stack.running("kafka")):
                await expect(status).to_contain_text(
                    re.compile("Out of date: .*Kafka.*shown is from")
                )
                await expect(page.locator("#history")).to_contain_text("sandbox admitted")
                await page.reload()
                await expect(status).to_contain_text(re.compile("Out of date: .*Kafka"))
            await expect(status).to_contain_text("Live")
            await page.click("#details h2 a")
            await expect(page.locator("script#data")).to_be_attached()
            await page.wait_for_load_state()
            bars = await page.evaluate("data.bars")
            assert [bar[1] for bar in bars if bar[1] != "reserved"][:2] == ["active", "frozen"]
            assert any("lease had run out" in (bar[6] or "") for bar in bars)

            await page.go_back()
            await expect(status).to_contain_text("Live")
            terminate([cell.api], 0)
            await expect(status).to_contain_text("the API server does not answer")


async def test_signing_in_again_behind_tls_and_paging_a_history(deploy, tmp_path):
    (folder := tmp_path / "tls").mkdir()
    Secured(folder)
    tls = {"cert_file": str(folder / "server.crt"), "key_file": str(folder / "server.key")}
    async with deploy(settings={"api": tls}) as cell:
        await cell.authority.admit("box")
        await asyncio.gather(*(cell.authority.revise("box") for _ in range(120)))
        url = await cell.start_api(ca_file=folder / "ca.crt")
        async with opened(url, cell.token("operator"), ignore_https_errors=True) as page:

            async def sign_in(life_s):
                """This stands for the browser's own prompt, which cannot be driven."""
                secret = base64.b64encode(f":{cell.token('operator', life_s)}".encode()).decode()
                await page.set_extra_http_headers({"Authorization": f"Basic {secret}"})

            await page.goto(f"{url}/#workspace=default&sandbox=box")
            await expect(page.locator("#history tbody tr")).to_have_count(100)
            await page.get_by_text("Show older events").click()
            await expect(page.locator("#history")).to_contain_text("That is all of it.")
            await expect(page.locator("#history td", has_text="sandbox revised")).to_have_count(120)

            await sign_in(2)
            await expect(page.get_by_role("status")).to_contain_text("expired")
            await expect(page.locator("#details")).to_contain_text("pending")
            await sign_in(3600)
            await page.get_by_text("Sign in again").click()
            await expect(page.get_by_role("status")).to_contain_text("Live")
            await expect(page.locator("#details h2")).to_contain_text("Sandbox box")


async def test_a_sandboxs_requests_and_its_workspaces_usage_are_shown(proxied):
    async with proxied() as proxy:
        cell, url = proxy.cell, proxy.upstream.url
        agent = await one_sandbox(proxy, proxy.policy("GET /items"))
        assert (await agent.call("GET", f"{url}/items"))[0] == 200
        async with opened(await cell.start_api(), cell.token("operator")) as page:
            await page.get_by_role("link", name="Usage").click()
            await expect(page.get_by_role("status")).to_contain_text("coordinator usage serve")
            cell.spawn("usage", python("coordinator", "usage", "serve", "--config", str(cell.path)))

            await page.evaluate("location.hash = 'workspace=acme&sandbox=box'")
            requests = page.locator("#requests")
            await expect(requests).to_contain_text(f"allowedGET {url}/items")
            assert (await agent.call("PUT", f"{url}/<b>x"))[0] == 403
            await expect(requests.locator("tbody tr").first).to_contain_text(
                f"deniedPUT {url}/<b>x"
            )
            await page.screenshot(path=SHOTS / "requests.png", full_page=True)
            await page.get_by_text("only denied").click()
            await expect(requests.locator("tbody tr")).to_have_count(1)

            owner = (await proxy.serving("acme")).owner_id
            terminate([proxy.processes["alpha"]], 0)
            await cell.operator.attest_death(owner)
            await expect(requests).to_contain_text("epoch 1 did not finish")

            await page.get_by_role("link", name="Usage").click()
            takeovers = page.locator("#workspaces tbody td").nth(5)
            await expect(takeovers).to_have_text("1")
            await page.locator("#workspaces").get_by_text("acme").click()
            await page.get_by_text("by day").click()
            await expect(page.locator("#usage h2")).to_contain_text("Usage of acme, by day")
            bar = page.locator("#usage rect.active").first
            assert (await bar.bounding_box())["height"] > 0
            await page.screenshot(path=SHOTS / "usage.png", full_page=True)
