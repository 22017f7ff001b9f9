"""Decide each system call that the filter passes to the runtime.

The runtime makes each `connect` itself, on its own copy of the socket and with its own copy
of the address. If the kernel made it, another thread could change either after the check.
"""

import asyncio
import errno
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from ipaddress import ip_address

from coordinator.proxy.confine import kernel
from coordinator.proxy.confine.addresses import inode_of, ip_destination
from coordinator.proxy.confine.dns import Resolver
from coordinator.proxy.confine.egress import Egress
from coordinator.proxy.confine.notifications import Call
from coordinator.proxy.confine.process_tree import ProcessTree
from coordinator.proxy.confine.programs import Programs
from coordinator.proxy.confine.servers import OwnServers
from coordinator.proxy.confine.tcp_sockets import TcpSockets
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.runtime.agent import Agent
from coordinator.proxy.wire.messages import Lookup, Opened, Program

_TARGET_AT = {"setpriority": 1, "ioprio_set": 1, "fcntl": 2}
"""Where a call has the id of the task that it acts on, if that is not first."""


class Calls:
    def __init__(
        self,
        agent: Agent,
        tree: ProcessTree,
        programs: Programs,
        may_allow: Callable[[Lookup], Awaitable[bool]],
    ) -> None:
        self._agent, self._tree, self._programs = agent, tree, programs
        self.servers, self._resolver = OwnServers(), Resolver(may_allow)
        self._egress, self._tcp = Egress(agent.connections), TcpSockets()

    async def aclose(self) -> None:
        self._tcp.close()
        await self._resolver.tasks.finish()
        await self._egress.close()

    async def handle(self, call: Call) -> None:
        match call.name:
            case "connect":
                await self._connect(call, call.inode(), call.read(call.words[1], call.integer(2)))
                call.finish()
            case "listen":
                await self.servers.note(call, inode := call.inode())
                self._tcp.forget(inode)
                call.let_it_run()
            case "socket" if call.integer(1) & 0xF == socket.SOCK_STREAM:
                self._tcp.open(call)
            case "socket":
                self._resolver.open_socket(call)
            case "bind" | "getsockname" | "sendto" | "recvfrom" | "recvmsg":
                self._resolver.use_socket(call)
            case _:
                self._require_own_target(call)
                call.let_it_run()

    async def _connect(self, call: Call, inode: int, address: bytes) -> None:
        if self._resolver.made(inode):
            self._resolver.address_to(inode, address)
        elif (protocol := call.protocol()).startswith("UNIX"):
            await self.servers.connect_unix(call, address)
        elif protocol.startswith("TCP"):
            destination = ip_destination(address)
            with self._tcp.take(call, inode) as agents:
                try:
                    await self._connect_tcp(call, agents, destination)
                except BlockingIOError:  # it is in progress
                    self._tcp.forget(inode_of(agents))
                    raise
                self._tcp.forget(inode_of(agents))
        else:
            raise kernel.failure(errno.EPERM)

    async def _connect_tcp(
        self, call: Call, agents: socket.socket, destination: Destination
    ) -> None:
        if (host := ip_address(destination.host)).is_unspecified:
            destination = destination._replace(host="127.0.0.1" if host.version == 4 else "::1")
        if destination == self._agent.options.proxy:
            await self._egress.to_proxy(agents, await self._identify(call))
        elif host.is_loopback or host.is_unspecified:
            await self.servers.connect_tcp(agents, destination)
        else:
            named = self._resolver.named(destination)
            await self._egress.to_host(agents, named, await self._identify(call))

    async def _identify(self, call: Call) -> Opened:
        def identify() -> Program:
            with suppress(OSError):  # an ancestor has just exited
                return self._programs.identify(self._tree.lineage(call.pid), self._agent.binaries)
            return self._programs.identify([call.pid], self._agent.binaries)

        program = await asyncio.to_thread(identify)
        call.require_waiting()  # or another thread's exec may have changed the program
        return Opened(program=program, pid=call.pid)

    def _require_own_target(self, call: Call) -> None:
        target = call.integer(_TARGET_AT.get(call.name, 0))
        try:
            if target > 0:
                is_own = bool(self._tree.lineage(target))
            else:
                group = -target or int(kernel.status_field(call.task, "NSpgid").split()[0])
                is_own = self._tree.has_whole_group(group)
        except FileNotFoundError:
            raise kernel.failure(errno.ESRCH) from None
        if not is_own:
            raise kernel.failure(errno.EPERM)
