"""`make bench-proxy`: print a table, and write `build/bench-proxy.json`."""

import argparse
import json
import logging
import resource
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack

import uvloop

from benchmarks.proxy import abuse, footprint, handover, sessions, traffic
from benchmarks.proxy.peers import peers
from benchmarks.proxy.rows import HEADER, Row
from benchmarks.proxy.testbed import FULL, QUICK, ProxySizes, testbed
from benchmarks.servers import CHECKOUT

PARTS = ("sessions", "footprint", "peers", "traffic", "abuse", "handover")


async def measure(sizes: ProxySizes, parts: Collection[str]) -> AsyncIterator[Row]:
    async with testbed(sizes) as bed:
        # Memory is measured first, before any traffic has made the replica grow.
        for row in await sessions.measure(bed) if "sessions" in parts else ():
            yield row
        for row in await footprint.measure(bed) if "footprint" in parts else ():
            yield row
        if "traffic" in parts:
            async with AsyncExitStack() as exits:
                running = peers(bed.load_direct)
                others = await exits.enter_async_context(running) if "peers" in parts else {}
                ways = {"ours": bed.load_proxied, **others, "direct": bed.load_direct}
                async for row in traffic.measure(bed, ways):
                    yield row
        for row in await abuse.measure(bed) if "abuse" in parts else ():
            yield row
        for row in await handover.measure(bed) if "handover" in parts else ():
            yield row


async def run(sizes: ProxySizes, parts: Collection[str]) -> None:
    rows: list[Row] = []
    (folder := CHECKOUT / "build").mkdir(exist_ok=True)
    print(HEADER, flush=True)
    async for row in measure(sizes, parts):
        rows.append(row)
        print(row, flush=True)
        runs = [{"name": each.name, **each.runs, "profile": each.profile} for each in rows]
        for name, content in (("", [each.summary() for each in rows]), ("-runs", runs)):
            (folder / f"bench-proxy{name}.json").write_text(json.dumps(content, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.proxy", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="short runs and few sessions")
    parser.add_argument(
        "--without", nargs="+", choices=PARTS, default=[], help="parts to leave out"
    )
    given = parser.parse_args()
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL + 1)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    uvloop.run(run(QUICK if given.quick else FULL, set(PARTS) - set(given.without)))


if __name__ == "__main__":
    main()
