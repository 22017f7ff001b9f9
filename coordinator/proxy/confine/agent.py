"""Start an agent under its policy, keep it frozen while it has no owner, and end it."""

import asyncio
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import AsyncExitStack, ExitStack, aclosing, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from coordinator.proxy.confine import file_rules, host, kernel, syscall_filter
from coordinator.proxy.confine.calls import Calls
from coordinator.proxy.confine.environment import variables
from coordinator.proxy.confine.init_process import SCRIPT, InitProcess
from coordinator.proxy.confine.notifications import answer_calls
from coordinator.proxy.confine.process_tree import ProcessTree
from coordinator.proxy.confine.programs import Programs
from coordinator.proxy.confine.terminal import Terminal
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.runtime.agent import LOOPBACK, Agent, RuntimeOptions, connect_on_loopback
from coordinator.proxy.runtime.bundle import Bundle
from coordinator.proxy.runtime.hooks import RunEnded
from coordinator.proxy.runtime.owner import ReplicaChannel
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.sockets import SocketStream
from coordinator.proxy.wire.streams import MessageStream, Stream, log
from coordinator.tasks import background

PASSED_ON = signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM
STOP_WHILE_FROZEN_S = 5.0
"""A frozen agent cannot act on a signal. It is killed if no owner comes this soon after one."""
ASK_AGAIN_S = 1.0
ANSWER_S = 30.0
ROOTS_EVERY_S = 600.0
STARTING_S = 8.0
SSH_SERVER = "-I", str(SCRIPT.with_name("ssh_server.py"))


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    secret: Collection[Path]
    """The runtime's files that the agent must not read."""
    read_only: Collection[Path]
    """Those that it must not change."""
    allows_exec: bool
    file_limit: tuple[int, int]
    """The limit on open files, from before the runtime raised its own."""


class _Stopped(Exception):
    def __init__(self, number: int) -> None:
        self.status = 128 + number


class ConfinedAgent(Agent):
    confines = True

    def __init__(self, options: RuntimeOptions, command: Command) -> None:
        super().__init__(options)
        self._command, self._terminal = command, Terminal()
        self._owner: ReplicaChannel | None = None
        self._is_owned, self._started = asyncio.Event(), asyncio.Event()
        self._ending: asyncio.Queue[Exception] = asyncio.Queue()
        self._init: InitProcess | None = None
        self._last_signal: int | None = None
        self._has_policy = asyncio.Event()

    def use(self, owner: ReplicaChannel | None) -> None:
        super().use(owner)
        self._owner = owner
        (self._is_owned.set if owner else self._is_owned.clear)()
        self._stop_soon_if_frozen()

    def receive(self, message: m.Binaries | m.Environment) -> None:
        if isinstance(message, m.Binaries):
            self.binaries = message.paths
            self._has_policy.set()

    def lose_authority(self, cause: str) -> None:
        super().lose_authority(cause)
        self._ending.put_nowait(RunEnded(f"the agent was ended, for the cause {cause!r}"))

    async def run(self, ready: Callable[[], object]) -> int:
        for number in PASSED_ON:
            if signal.getsignal(number) is not signal.SIG_IGN or number == signal.SIGINT:
                asyncio.get_running_loop().add_signal_handler(number, self._pass_on, number)
        # A runtime that Ctrl-Z had stopped could not freeze its agent.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTSTP, lambda: None)
        ready()
        try:
            async with AsyncExitStack() as exits, background(self._raise_when_ended()):
                return await self._run(exits)
        except _Stopped as stopped:
            return stopped.status

    async def connect(self, wanted: m.Connect) -> Stream:
        if wanted.service == "port":
            return await super().connect(wanted)
        if not self._command.allows_exec:
            raise ProxyError("policy_denied", "its runtime was started with --no-exec")
        try:
            async with asyncio.timeout(STARTING_S):
                await self._started.wait()
        except TimeoutError:
            raise ProxyError("upstream_failed", "its agent has not started") from None
        if wanted.service == "ssh":
            return await self._start_ssh_server(wanted.command)
        if wanted.port in self.options.exposed:
            return await super().connect(wanted)
        listens_on = self._calls.servers.listens_on
        own = [each for each in LOOPBACK if await listens_on(Destination(each, wanted.port))]
        return await connect_on_loopback(own, wanted.port)

    async def _run(self, exits: AsyncExitStack) -> int:
        """What is put in `exits` is undone only after the tasks have stopped."""
        environment, confinement = await self._wait_for_environment()
        bundle = exits.enter_context(closing(Bundle(self.options.bundle_file)))
        bundle.update(environment.roots)
        user, group = host.account(confinement)
        given = variables(self.options.proxy, bundle.path, environment.keys, user)
        init = exits.enter_context(
            closing(InitProcess(self._command.argv, given, self._terminal.exists))
        )
        resource.prlimit(init.pid, resource.RLIMIT_NOFILE, self._command.file_limit)
        listener = await self._confine(init, confinement, (user, group), bundle.path)
        exits.callback(os.close, listener)
        tree, programs = ProcessTree(init), Programs(SSH_SERVER)
        self._calls = await exits.enter_async_context(
            aclosing(Calls(self, tree, programs, self._may_allow))
        )
        await self._wait_for_owner()
        exits.callback(self._terminal.take_back)
        exits.push_async_callback(tree.kill)
        init.send({})
        self._init = init
        self._started.set()
        async with background(
            answer_calls(listener, self._calls.handle),
            self._follow_owners(tree),
            self._renew_roots(bundle),
        ):
            return await init.exit_status()

    async def _confine(
        self, init: InitProcess, confinement: m.Confinement, account: tuple[int, int], bundle: Path
    ) -> int:
        command, version = self._command, file_rules.abi()
        needed = [bundle, *(host.ssh_server_code() if command.allows_exec else ())]
        own = file_rules.OwnFiles(command.secret, [*command.read_only, *host.own_code()], needed)
        scoped = version >= file_rules.SCOPE_ABI
        setup = {
            "user": account[0],
            "group": account[1],
            "filter": syscall_filter.program(init.pid, os.getpgrp(), scoped).hex(),
            "seccomp": kernel.number("seccomp"),
            "landlock": kernel.number("landlock_restrict_self"),
            # It tries these once it is confined, since a kernel may have no Landlock.
            "unreadable": [os.path.realpath(each) for each in command.secret],
            "unwritable": [os.path.realpath(each) for each in (*command.read_only, SCRIPT)],
            "takes_terminal": self._terminal.is_lent,
        }
        ruleset = file_rules.ruleset(confinement, own, version)
        try:
            return await init.confine(setup, ruleset)
        finally:
            if ruleset is not None:
                os.close(ruleset)

    async def _wait_for_owner(self) -> ReplicaChannel:
        while self._owner is None:
            await self._is_owned.wait()
        return self._owner

    async def _ask(self, request: m.ProxyMessage) -> m.ProxyMessage:
        """Return the answer of an owner that is still the owner."""
        while True:
            owner = await self._wait_for_owner()
            try:
                with owner.channel.open() as stream:
                    await (messages := MessageStream(stream)).send(request)
                    async with asyncio.timeout(ANSWER_S):
                        answer = await messages.receive()
                if owner is self._owner:
                    return answer
            except OSError:
                if owner is self._owner:
                    await asyncio.sleep(ASK_AGAIN_S)

    async def _wait_for_environment(self) -> tuple[m.Environment, m.Confinement]:
        said = None
        while not isinstance(answer := await self._ask(m.Starting()), m.Environment):
            if isinstance(answer, m.Declined) and answer.detail != said:
                log.warning("the agent cannot start yet: %r", said := answer.detail)
            with suppress(TimeoutError):
                async with asyncio.timeout(ASK_AGAIN_S):
                    await self._has_policy.wait()
            self._has_policy.clear()
        if answer.confinement is None:
            raise RunEnded("the agent was not started, because its owner sent no policy")
        self.confinement = answer.confinement
        return answer, answer.confinement

    async def _may_allow(self, lookup: m.Lookup) -> bool:
        async with asyncio.timeout(ANSWER_S):
            return isinstance(await self._ask(lookup), m.Connected)

    async def _renew_roots(self, bundle: Bundle) -> None:
        while True:
            await asyncio.sleep(ROOTS_EVERY_S)
            if isinstance(answer := await self._ask(m.Starting()), m.Environment):
                bundle.update(answer.roots)

    async def _follow_owners(self, tree: ProcessTree) -> None:
        while True:
            async with background(tree.thaw()):
                while self._owner is not None:
                    await self._owner.lost.wait()
            self._terminal.take_back()
            await tree.freeze()
            log.info("the agent is frozen")
            async with background(tree.keep_frozen()):
                await self._wait_for_owner()
            self._terminal.lend_again()

    def _pass_on(self, number: int) -> None:
        if self._init is None:
            self._ending.put_nowait(_Stopped(number))
            return
        with suppress(OSError):
            self._init.send({"signal": number})
        self._last_signal = number
        self._stop_soon_if_frozen()
        if number != signal.SIGTERM:  # an agent often outlives the others
            self._last_signal = None

    def _stop_soon_if_frozen(self) -> None:
        def stop(number: int) -> None:
            if self._owner is None:
                self._ending.put_nowait(_Stopped(number))

        if self._owner is None and self._last_signal is not None:
            asyncio.get_running_loop().call_later(STOP_WHILE_FROZEN_S, stop, self._last_signal)

    async def _raise_when_ended(self) -> NoReturn:
        raise await self._ending.get()

    async def _start_ssh_server(self, command: Sequence[str]) -> Stream:
        """It gets a pseudo-terminal too, because the policy may not let it open one."""
        ours, theirs = socket.socketpair()
        with ExitStack() as sent, ExitStack() as on_failure:
            on_failure.enter_context(ours)
            descriptors = [sent.enter_context(theirs).fileno()]
            with suppress(OSError):
                descriptors += os.openpty()
            for each in descriptors[1:]:
                sent.callback(os.close, each)
            if self._init is not None:
                start = [sys.executable, *SSH_SERVER, str(len(descriptors)), *command]
                self._init.send({"start": start}, descriptors)
            _, stream = await asyncio.get_running_loop().connect_accepted_socket(SocketStream, ours)
            on_failure.pop_all()
        return stream
