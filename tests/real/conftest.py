"""One real Kafka and one real Redis for the whole run, and a deployment for each test."""

import asyncio
import inspect
import json
import os
import signal
import ssl
import subprocess
import time
import uuid
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

from coordinator import Authority, Operator, Replica, Unavailable
from coordinator.config import read_config
from coordinator.dev.demo.proxy.deployment import ProxyDeployment
from coordinator.dev.local.processes import free_port, python, spawn, terminate
from coordinator.dev.local.stack import Stack
from coordinator.engine.rules.status import sandbox_status
from coordinator.ops.provision.cells import ProvisionSpec, provision
from coordinator.protocol import tokens
from coordinator.protocol.claims import Bearer
from coordinator.replay.log_reader import replay
from coordinator.tasks import background
from coordinator.transport.connection import connect
from tests.real import forked
from tests.sdk.conftest import Recorder

TIMEOUT_S = 60
NO_ROOTS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
"""For plain HTTP. Otherwise httpx loads every public root for each client, which takes 0.1 s."""


async def until(look):
    """Poll until `look` returns a true value, also while it raises `Unavailable`.

    A costly `look` is called less often, to leave the cores to the processes that it waits for.
    """
    give_up, last = time.monotonic() + TIMEOUT_S, None
    while time.monotonic() < give_up:
        began = time.process_time()
        try:
            last = look()
            if last := await last if inspect.isawaitable(last) else last:
                return last
        except Unavailable as error:
            last = error
        await asyncio.sleep(min(0.02 + 10 * (time.process_time() - began), 0.25))
    raise AssertionError(f"still {last!r} after {TIMEOUT_S} s")


def answers(url, status, verify=NO_ROOTS):
    try:
        return httpx.get(url, verify=verify).status_code == status
    except httpx.TransportError:
        return False


def coordinator(*arguments, config=None, **options):
    environment = {**os.environ, **options.pop("env", {})}
    if config:
        environment["COORDINATOR_CONFIG"] = str(config)
    words, cwd = list(map(str, arguments)), options.pop("cwd", Path.cwd())
    if options or "PYTHONPATH" in environment or words[0] in ("chaos", "demo"):
        options |= {"capture_output": True, "text": True, "env": environment, "cwd": cwd}
        done = subprocess.run(python("coordinator", *words), timeout=400, **options)
    else:
        done = forked.run(words, environment, cwd, timeout=200)
    assert "Traceback" not in done.stderr
    return done


def coordinator_json(*arguments, code=0, **options):
    done = coordinator(*arguments, "--json", **options)
    assert done.returncode == code, done.stderr + done.stdout
    return json.loads(done.stdout)


@pytest.fixture(scope="session")
def session_stack(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("stack"), dies_with_parent=True)
    yield stack
    stack.down(0)


@pytest.fixture
async def stack(session_stack):
    await session_stack.start_servers()
    yield session_stack
    terminate(session_stack.running("worker"), 0)


def plan_for(stack, **options):
    return ProvisionSpec(
        kafka=stack.address("kafka"),
        redis=f"redis://{stack.address('redis')}",
        prefix=f"t{uuid.uuid4().hex[:8]}",
        replication=1,
        shared_partitions=2,
        **options,
    )


class RealCell:
    def __init__(self, stack, directory, exits):
        self.stack, self.directory, self.exits = stack, directory, exits

    async def create(self, lease_ms=6000, workers=1, receipts=False, timing=None, **plan):
        # Short leases keep the tests quick. The other deadlines must not fire on a busy machine.
        timing = {"lease_ms": lease_ms, "activation_ms": 20_000, **(timing or {})}
        plan = plan_for(self.stack, receipts=receipts, timing=timing, **plan)
        self.path = await provision(self.directory, plan)
        self.config = read_config(self.path, {})
        self.workers = await asyncio.gather(*(self.add_worker() for _ in range(workers)))
        self.connection = await self.exits.enter_async_context(connect(self.config))
        self.authority = await self.authority_of(self.config.cell)
        operator = Operator.connect(self.config, timeout=TIMEOUT_S)
        self.operator = await self.exits.enter_async_context(operator)
        return self

    async def authority_of(self, cell, timeout=TIMEOUT_S):
        config = self.config.model_copy(update={"cell": cell})
        return await self.exits.enter_async_context(Authority.connect(config, timeout=timeout))

    async def add_worker(self):
        return await self.stack.start_worker(self.path)

    async def add_replica(self, name, handler=None, **options):
        """Run a replica in this process, so that a test can see its sessions."""
        handler, joined = handler or Recorder(), asyncio.Event()

        async def serve():
            async with Replica.connect(self.config, name=name, timeout=60, **options) as replica:
                joined.set()
                await replica.serve(handler)

        await self.exits.enter_async_context(background(serve()))
        await joined.wait()
        return handler

    async def start_replica(self, name, *options):
        """Run a replica in a process of its own, so that a test can kill it."""
        command = python("coordinator", "replica", "run", "--name", name, "--timeout", "60")
        command += ["--config", str(self.path), *options]
        process, child = self.spawn(name, command)

        async def joined():
            return (name, "live") in [(r.name, r.state) for r in await self.operator.replicas()]

        await until(joined)
        return process, child

    async def cli(self, *arguments, code=0):
        """Run a command in a thread, so that this process's replicas keep their leases."""
        return await asyncio.to_thread(coordinator_json, *arguments, config=self.path, code=code)

    @contextmanager
    def paused(self, *processes):
        for process in processes:
            process.send(signal.SIGSTOP)
        yield
        for process in processes:
            process.send(signal.SIGCONT)

    def spawn(self, name, command):
        process, child = spawn(name, command, self.directory / f"{name}.log", dies_with_parent=True)
        self.exits.callback(child.wait)
        self.exits.callback(terminate, [process], 0)
        return process, child

    async def start_api(self, *options, ca_file=None):
        """Start the API, and return its URL once it is ready."""
        url = f"{'https' if ca_file else 'http'}://127.0.0.1:{free_port()}"
        listen = ["--listen", url.partition("//")[2], "--config", str(self.path)]
        self.api, _ = self.spawn("api", python("coordinator", "api", *listen, *options))
        trust = ssl.create_default_context(cafile=ca_file) if ca_file else NO_ROOTS
        await until(lambda: answers(f"{url}/readyz", 200, trust))
        return url

    def token(self, key="authority", life_s=3600):
        key = self.config.key(key) if isinstance(key, str) else key
        return tokens.issue(key, Bearer(cell=self.config.cell, exp=int(time.time() + life_s)))

    async def declare(self, **sections):
        """Add to the cell's own cell.yaml, and apply it."""
        file = self.directory / "cell.yaml"
        declared = yaml.safe_load(file.read_text())
        for section, entries in sections.items():
            for name, fields in entries.items():
                declared[section].setdefault(name, {}).update(fields)
        file.write_text(yaml.safe_dump(declared))
        return await self.operator.apply(file)

    async def active(self, sandbox, above=0):
        async def look():
            status = await self.authority.lookup(sandbox)
            return status if status and status.acknowledged and status.epoch > above else None

        return await until(look)

    def leads(self, worker, cell="default"):
        """Return whether the worker leads the cell, according to its own log."""
        words = ("leading term", "handed over", "is over", "is halted")
        log = worker.output().splitlines()
        lines = [x for x in log if f"cell {cell}" in x and any(word in x for word in words)]
        return bool(lines) and "leading term" in lines[-1]

    async def leader_and_standby(self):
        def settled():
            ranked = sorted(self.workers, key=self.leads, reverse=True)
            return ranked if [self.leads(worker) for worker in ranked] == [True, False] else None

        return await until(settled)

    async def redis_equals_the_log(self):
        async def equal():
            rows = sorted((await replay(self.connection)).state.sandboxes.items())
            return await self.authority.sandboxes() == [sandbox_status(row) for _, row in rows]

        return await until(equal)


@pytest.fixture
async def deploy(stack, tmp_path):
    """Give `async with deploy() as cell`, whose tasks start and end inside the test."""

    @asynccontextmanager
    async def deployed(**options):
        async with AsyncExitStack() as exits:
            yield await RealCell(stack, tmp_path, exits).create(**options)

    return deployed


@pytest.fixture
def proxied(deploy):
    @asynccontextmanager
    async def running(*routes):
        async with deploy(lease_ms=14_000) as cell:
            proxy = ProxyDeployment(cell.path, cell.authority, cell.operator)
            proxy.cell = cell
            proxy.upstream.app.add_routes(routes)
            async with proxy.running():
                yield proxy
            assert [name for name in proxy.processes if "Traceback" in proxy.log(name)] == []

    return running
