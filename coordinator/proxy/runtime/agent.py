"""What a runtime does for an agent that something else has started, as a sidecar does."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from coordinator import PublicKey
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.runtime.bundle import Bundle
from coordinator.proxy.runtime.hooks import Hooks
from coordinator.proxy.runtime.outbound import AgentConnections
from coordinator.proxy.runtime.owner import ReplicaChannel
from coordinator.proxy.runtime.svids import SvidSource
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.channel import MAX_STREAMS
from coordinator.proxy.wire.sockets import connect, listening
from coordinator.proxy.wire.streams import Stream

MAX_AGENT_CONNECTIONS = MAX_STREAMS // 2
LOOPBACK = ("127.0.0.1", "::1")


@dataclass(frozen=True)
class RuntimeOptions:
    listen: Destination
    proxy: Destination
    hooks: Hooks = field(default_factory=Hooks)
    silence_s: float = 10.0
    hold_s: float = 20.0
    exposed: Collection[int] = ()
    window_s: float | None = None
    svid: SvidSource = field(default_factory=SvidSource)
    bundle_file: Path | None = None
    controllers: Collection[PublicKey] = ()
    """Each may ask for the token in `token_file`, which proves what pod this runtime is in."""
    token_file: Path | None = None


class Agent:
    confines = False
    confinement: m.Confinement | None = None
    binaries: Sequence[str] = ()
    """The exact paths that the current policy lists."""

    def __init__(self, options: RuntimeOptions) -> None:
        self.options, self.connections = options, AgentConnections(options.hold_s)
        self._bundle: Bundle | None = None

    @property
    def wants_roots(self) -> bool:
        return self.options.bundle_file is not None and not self.confines

    async def run(self, ready: Callable[[], object]) -> int:
        """Serve the agent, and return its exit status if that can be known."""
        proxy, file = self.options.proxy, self.options.bundle_file
        with closing(Bundle(file)) if file else nullcontext() as self._bundle:
            async with listening(proxy, self.connections.serve, MAX_AGENT_CONNECTIONS):
                ready()
                return await asyncio.Future[int]()

    def receive(self, message: m.Binaries | m.Environment) -> None:
        """Take what the owner has sent unasked."""
        if isinstance(message, m.Environment) and self._bundle is not None:
            self._bundle.update(message.roots)

    def use(self, owner: ReplicaChannel | None) -> None:
        self.connections.use(owner)

    def lose_authority(self, cause: str) -> None:
        """No owner will come again."""
        self.connections.use(None, expects_another=False)

    async def connect(self, wanted: m.Connect) -> Stream:
        """Open a connection into the sandbox, or raise `ProxyError`."""
        if wanted.service == "ssh":
            why = "its runtime is a sidecar; only `coordinator run` can start a command"
            raise ProxyError("policy_denied", why)
        if wanted.port not in self.options.exposed:
            why = f"its runtime was not started with --expose {wanted.port}"
            raise ProxyError("policy_denied", why)
        return await connect_on_loopback(LOOPBACK, wanted.port)


async def connect_on_loopback(hosts: Sequence[str], port: int) -> Stream:
    for host in hosts:
        with suppress(OSError):
            return await connect(host, port)
    raise ProxyError("upstream_failed", f"nothing listens on port {port}")
