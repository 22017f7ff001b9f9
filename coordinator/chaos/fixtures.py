"""Real faults for your own tests. Put `pytest_plugins = ["coordinator.chaos.fixtures"]` in the
top `conftest.py`, and take the `lab` fixture."""

import asyncio
from collections.abc import Iterator
from pathlib import Path

import pytest

from coordinator.chaos.real.lab import Lab
from coordinator.chaos.real.servers import LabServers

__all__ = ["Lab", "lab", "lab_servers"]


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "lab(lease=14, workers=2, receipts=False, replicated=False): set up `lab`"
    )


@pytest.fixture(scope="session")
def lab_servers(tmp_path_factory: pytest.TempPathFactory) -> Iterator[dict[bool, LabServers]]:
    """Hold the servers, which are started on first use and shared by every test."""
    started: dict[bool, LabServers] = {}
    yield started
    for servers in started.values():
        servers.close()


@pytest.fixture
def lab(
    request: pytest.FixtureRequest,
    lab_servers: dict[bool, LabServers],
    tmp_path_factory: pytest.TempPathFactory,
) -> Iterator[Lab]:
    """Give a test a cell of its own, with workspace and pool `default`, and running workers."""
    marker = request.node.get_closest_marker("lab")
    yield from _lab(lab_servers, tmp_path_factory.mktemp("lab"), **marker.kwargs if marker else {})


def _lab(
    started: dict[bool, LabServers],
    folder: Path,
    *,
    lease: float = 14,
    workers: int = 2,
    receipts: bool = False,
    replicated: bool = False,
) -> Iterator[Lab]:
    async def set_up() -> None:
        if fresh:
            await started[replicated].start()
        await made._provision({"lease_ms": round(lease * 1000)}, receipts)
        await made._start_workers(workers)

    if fresh := replicated not in started:
        brokers = 3 if replicated else 1
        started[replicated] = LabServers(folder / "servers", brokers=brokers, sentinel=replicated)
    made = Lab(started[replicated], folder)
    try:
        asyncio.run(set_up())
        yield made
    finally:
        made._close()
