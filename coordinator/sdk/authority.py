"""The SDK for a gateway or broker."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, Self, TypedDict, Unpack

from coordinator.config import Config, ConfigSource
from coordinator.errors import InvalidInput, Refused, WaitTimedOut
from coordinator.protocol import commands as c
from coordinator.protocol.codec import checked, printable
from coordinator.protocol.enums import Phase, Reason
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.protocol.labels import parse_selector
from coordinator.protocol.replies import SandboxStatus
from coordinator.protocol.values import AboutSandbox
from coordinator.sdk.cells import Cells
from coordinator.sdk.conditional_suspend import owners_answer
from coordinator.sdk.status_reader import CATCH_UP_S, LONGEST_POLL_S
from coordinator.transport.connection import Connection, connect_cells

DEFAULT_TIMEOUT_S = 10.0
FIRST_GENERATION = "1"


class Attribution(TypedDict, total=False):
    """Who asked for a change, and why. The log keeps both as this key's word."""

    actor: str | None
    reason: str | None


class Authority:
    """Admits and changes the sandboxes of the workspaces that belong to its key.

    A command returns the sandbox's status once the log has accepted it, or raises `Refused`. It is
    retried within the timeout and applies at most once. After `OutcomeUnknown`, repeat it with the
    same `command_id` to get the first outcome. Commands that are awaited one after another apply in
    that order. Each goes to the cell that has its workspace. One with a `selector` is refused
    unless the sandbox's labels match it.
    """

    def __init__(
        self,
        connections: Sequence[Connection],
        key: SigningKey,
        workspace: str,
        timeout: float,
        by: c.Attributed | None = None,
    ) -> None:
        """Use `Authority.connect` instead."""
        self._clock, self._workspace, self._timeout = connections[0].clock, workspace, timeout
        self._cells = Cells(connections, key, timeout, by)

    @classmethod
    @asynccontextmanager
    async def connect(
        cls,
        config: ConfigSource = None,
        *,
        timeout: float = DEFAULT_TIMEOUT_S,
        actor: str | None = None,
        reason: str | None = None,
    ) -> AsyncIterator[Self]:
        """`actor` and `reason` apply to each change that gives none of its own."""
        settings, by = Config.load(config), checked(c.Attributed, actor=actor, reason=reason)
        async with connect_cells(settings, settings.cells) as connections:
            authority = cls(connections, settings.key("authority"), settings.workspace, timeout, by)
            async with authority._cells.open():
                yield authority

    async def admit(
        self,
        sandbox: str,
        *,
        generation: str = FIRST_GENERATION,
        runtime_key: PublicKey | None = None,
        node: str | None = None,
        protocol: int = 1,
        pins: Mapping[str, str] | None = None,
        policy: bytes | None = None,
        policy_revision: int = 1,
        policy_hash: str | None = None,
        provider_revision: int = 0,
        config_revision: int = 0,
        auth_epoch: int = 0,
        runtime_address: str | None = None,
        labels: Mapping[str, str] | None = None,
        suspend_after_idle: int | None = None,
        workspace: str | None = None,
        command_id: str | None = None,
        **by: Unpack[Attribution],
    ) -> SandboxStatus:
        """Start a sandbox. `runtime_key` is required unless its pool waives receipts.

        `node` is where it runs, which a per-node pool needs. `protocol` is the version that its
        runtime speaks, which its owner must speak too.
        """
        return await self._command(
            c.Admit,
            (workspace, sandbox, command_id),
            generation=generation,
            runtime_key=_raw(runtime_key),
            node=node,
            protocol=protocol,
            pins=pins or None,
            policy=policy,
            policy_revision=policy_revision,
            policy_hash=policy_hash,
            provider_revision=provider_revision,
            config_revision=config_revision,
            auth_epoch=auth_epoch,
            runtime_address=runtime_address,
            labels=labels or None,
            suspend_after_idle=suspend_after_idle,
            **by,
        )

    async def suspend(
        self,
        sandbox: str,
        *,
        generation: str | None = None,
        if_idle_since: int | None = None,
        selector: str | None = None,
        workspace: str | None = None,
        command_id: str | None = None,
        **by: Unpack[Attribution],
    ) -> SandboxStatus:
        """Release its session. With `generation`, refuse unless that is the current one.

        `if_idle_since` is a status's `idle_since_ms`. The call then returns once the owner has let
        go, and raises `Refused` as `not_idle` if the sandbox has had any work since that time.
        """
        guards = {"generation": generation, "if_idle_since": if_idle_since, "selector": selector}
        status = await self._command(c.Suspend, (workspace, sandbox, command_id), **guards, **by)
        if if_idle_since is None:
            return status
        read = partial(self.inspect, sandbox, workspace=workspace)
        return await owners_answer(status, read, self._clock, self._timeout)

    async def resume(
        self,
        sandbox: str,
        *,
        node: str | None = None,
        generation: str | None = None,
        runtime_address: str | None = None,
        runtime_key: PublicKey | None = None,
        workspace: str | None = None,
        command_id: str | None = None,
        **by: Unpack[Attribution],
    ) -> SandboxStatus:
        """Give a suspended sandbox a new session, at a higher epoch, on any replica of its pool.

        A new `runtime_key` retires the old one. A running sandbox changes only if it is given a new
        address or key, and then it gets a new session too.
        """
        runtime = {"runtime_address": runtime_address, "runtime_key": _raw(runtime_key)}
        target = workspace, sandbox, command_id
        return await self._command(
            c.Resume, target, generation=generation, node=node, **runtime, **by
        )

    async def revise(
        self,
        sandbox: str,
        *,
        policy: bytes | None = None,
        policy_revision: int | None = None,
        policy_hash: str | None = None,
        provider_revision: int | None = None,
        config_revision: int | None = None,
        auth_epoch: int | None = None,
        generation: str | None = None,
        labels: Mapping[str, str | None] | None = None,
        if_changed: bool = False,
        suspend_after_idle: int | None = None,
        selector: str | None = None,
        workspace: str | None = None,
        command_id: str | None = None,
        **by: Unpack[Attribution],
    ) -> SandboxStatus:
        """Change the terms that are given. A policy, or no argument, takes the next revision.

        With `if_changed`, a policy that the sandbox already has does not. `labels` are merged into
        the sandbox's, and a value of None removes one.
        """
        return await self._command(
            c.Revise,
            (workspace, sandbox, command_id),
            generation=generation,
            policy=policy,
            policy_revision=policy_revision,
            policy_hash=policy_hash,
            provider_revision=provider_revision,
            config_revision=config_revision,
            auth_epoch=auth_epoch,
            labels=labels,
            if_changed=if_changed or None,
            suspend_after_idle=suspend_after_idle,
            selector=selector,
            **by,
        )

    async def restart(
        self,
        sandbox: str,
        *,
        generation: str,
        runtime_key: PublicKey | None = None,
        node: str | None = None,
        protocol: int | None = None,
        runtime_address: str | None = None,
        workspace: str | None = None,
        command_id: str | None = None,
        **by: Unpack[Attribution],
    ) -> SandboxStatus:
        """Retire the current generation and start this one."""
        run = {"generation": generation, "runtime_key": _raw(runtime_key)}
        target = workspace, sandbox, command_id
        return await self._command(
            c.Restart,
            target,
            **run,
            node=node,
            protocol=protocol,
            runtime_address=runtime_address,
            **by,
        )

    async def migrate(
        self,
        sandbox: str,
        *,
        generation: str,
        runtime_key: PublicKey | None = None,
        node: str | None = None,
        protocol: int | None = None,
        runtime_address: str | None = None,
        workspace: str | None = None,
        **by: Unpack[Attribution],
    ) -> SandboxStatus:
        """Move the sandbox, as a new generation, if its workspace now chooses another pool.

        Omitted arguments keep their values. It is refused if that pool has no room, and is safe to
        repeat.
        """
        run = {"generation": generation, "runtime_key": _raw(runtime_key)}
        target = workspace, sandbox, None
        return await self._command(
            c.Migrate,
            target,
            **run,
            node=node,
            protocol=protocol,
            runtime_address=runtime_address,
            **by,
        )

    async def revoke(
        self,
        sandbox: str,
        *,
        generation: str | None = None,
        if_admitted: bool = False,
        selector: str | None = None,
        workspace: str | None = None,
        command_id: str | None = None,
        **by: Unpack[Attribution],
    ) -> SandboxStatus:
        """Stop a generation for good, even if it has not started yet. Safe to repeat.

        With no `generation` it stops the current one, and a repeat with the same `command_id`
        spares a later one. With `if_admitted`, it is refused for any but the current one.
        """
        return await self._command(
            c.Revoke,
            (workspace, sandbox, command_id),
            generation=generation,
            current=generation is None or None,
            if_admitted=if_admitted or None,
            selector=selector,
            **by,
        )

    async def delete(
        self,
        sandbox: str,
        *,
        if_admitted: bool = False,
        selector: str | None = None,
        workspace: str | None = None,
        **by: Unpack[Attribution],
    ) -> SandboxStatus:
        """End the id for good, even if it has not been admitted yet, unless `if_admitted`."""
        target = workspace, sandbox, None
        return await self._command(
            c.Delete, target, if_admitted=if_admitted or None, selector=selector, **by
        )

    async def create_workspace(
        self, workspace: str, template: str = "default", **by: Unpack[Attribution]
    ) -> None:
        """Create a workspace in the configured cell, from one of this authority's `templates`.

        Its id must be a UUID. One that this authority has already is left as it is.
        """
        command = checked(c.CreateWorkspace, workspace=workspace, template=template, **by)
        await self._cells.home.commands.call(command)

    async def delete_workspace(self, workspace: str, **by: Unpack[Attribution]) -> None:
        """Delete a workspace that this authority could create, and its sandboxes, for good."""
        await self._cells.home.commands.call(checked(c.DeleteWorkspace, workspace=workspace, **by))

    async def inspect(self, sandbox: str, *, workspace: str | None = None) -> SandboxStatus:
        """Return the signed status, through the log. Unlike `lookup`, it needs no Redis."""
        return await self._command(c.Inspect, (workspace, sandbox, None))

    async def policy(self, sandbox: str, *, workspace: str | None = None) -> bytes | None:
        """Return the sandbox's current policy document, through the log, or None if it has none."""
        name, sandbox = self._key(workspace, sandbox)
        command = c.Inspect(workspace=name, sandbox=sandbox, with_policy=True)
        return (await self._cells.call(command, None)).policy

    async def lookup(self, sandbox: str, *, workspace: str | None = None) -> SandboxStatus | None:
        """Return the status in Redis, or None. It reflects this client's own earlier commands."""
        name, sandbox = self._key(workspace, sandbox)
        return await (await self._cells.statuses(name)).sandbox(name, sandbox)

    async def sandboxes(
        self, *, selector: str | None = None, workspace: str | None = None
    ) -> list[SandboxStatus]:
        """Return a workspace's statuses from Redis, recently deleted ids included, sorted by id."""
        name, _ = self._key(workspace, "all")
        wanted = None if selector is None else parse_selector(selector)
        statuses = await (await self._cells.statuses(name)).sandboxes(name)
        return [each for each in statuses if wanted is None or wanted.matches(each.labels)]

    async def watch(
        self, *, after: int = 0, workspace: str | None = None
    ) -> AsyncIterator[SandboxStatus]:
        """Yield each sandbox's status if its `version` is above `after`, and whenever it changes.

        Changes in quick succession may arrive as one, but the latest always arrives. An outage of
        Redis that outlasts the timeout raises `Unavailable`; resume from the last version seen.
        A watcher that has missed a deletion which is no longer held gets `Refused`, as
        `cursor_gone`, and must list again. The rows come from Redis and are not signed;
        `Subscriber` reads the log.
        """
        (name, _), known = self._key(workspace, "all"), bool(after)
        async with aclosing((await self._cells.statuses(name)).watch(name, after)) as pages:
            async for page in pages:
                if not (known or page):  # a misspelt workspace must not look empty
                    await self._cells.require(name)
                known = True
                for status in page:
                    yield status

    async def wait_for(
        self,
        sandbox: str,
        phase: Phase | str = Phase.ACTIVE,
        *,
        timeout: float | None = None,
        workspace: str | None = None,
    ) -> SandboxStatus:
        """Wait for a phase. Active means that the owner has every revision, and reports no fault.

        Raises `Refused` at once if the sandbox is unknown, has ended and cannot get there, or is
        wanted active and has a policy that its owner rejected.
        """
        if phase not in set(Phase):
            raise InvalidInput(f"phase: must be one of {', '.join(Phase)}")
        timeout = self._timeout if timeout is None else timeout
        give_up, wait_s = self._clock.now() + timeout, CATCH_UP_S
        while True:
            status = await self.lookup(sandbox, workspace=workspace)
            if status is None:
                status = await self.inspect(sandbox, workspace=workspace)  # it may be compacted
            working = status.acknowledged and status.message is None
            if status.phase == phase and (working or phase != Phase.ACTIVE):
                return status
            if status.rejected and phase == Phase.ACTIVE:
                raise Refused(Reason.POLICY_REJECTED, printable(status.message or ""))
            if status.phase is Phase.DELETED:
                raise Refused(Reason.SANDBOX_DELETED, f"it was deleted before it became {phase}")
            if status.phase is Phase.STOPPED and phase != Phase.DELETED:
                raise Refused(Reason.GENERATION_RETIRED, f"it has stopped ({status.reason})")
            if self._clock.now() >= give_up:
                raise WaitTimedOut(f"after {timeout:g} s the sandbox is {_short_of(phase, status)}")
            await self._clock.sleep(wait_s)
            wait_s = min(2 * wait_s, LONGEST_POLL_S)

    def _key(self, workspace: str | None, sandbox: str) -> tuple[str, str]:
        workspace = self._workspace if workspace is None else workspace
        return checked(AboutSandbox, workspace=workspace, sandbox=sandbox).key

    async def _command(
        self, kind: Any, target: tuple[str | None, str, str | None], **fields: Any
    ) -> SandboxStatus:
        workspace, sandbox, command_id = target
        workspace = self._workspace if workspace is None else workspace
        command = checked(kind, workspace=workspace, sandbox=sandbox, **fields)
        return (await self._cells.call(command, command_id)).status


def _short_of(phase: str, status: SandboxStatus) -> str:
    said = f"; its owner says: {printable(status.message)}" if status.message else ""
    if status.phase == phase:
        return f"{phase}{said}" if said else f"{phase} (unacknowledged)"
    return f"{status.phase}{f' ({status.reason})' if status.reason else ''}, not {phase}{said}"


def _raw(key: PublicKey | None) -> bytes | None:
    if key is not None and not isinstance(key, PublicKey):
        raise InvalidInput("runtime_key: must be a PublicKey, such as `signing_key.public`")
    return None if key is None else key.raw
