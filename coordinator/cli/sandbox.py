"""`coordinator sandbox`."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import click

from coordinator import Authority, Phase, PublicKey, Reason, Refused, SandboxStatus
from coordinator.cli import frame
from coordinator.client.authority import FIRST_GENERATION
from coordinator.errors import CoordinatorError, InvalidInput
from coordinator.files import read_limited
from coordinator.model.codec import checked, printable
from coordinator.model.values import MAX_POLICY_BYTES, AboutSandbox, digest_of

COLUMNS = ("id", "workspace", "generation", "phase", "owner", "epoch", "policy_revision", "reason")

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _all(*decorators: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _policy(_context: object, _option: object, path: Path | None) -> bytes | None:
    return None if path is None else read_limited(path, MAX_POLICY_BYTES, "the policy")


def _public_key(_context: object, _option: object, text: str | None) -> PublicKey | None:
    return None if text is None else PublicKey.parse(text)


def _pins(_context: object, _option: object, texts: tuple[str, ...]) -> dict[str, str]:
    pins = {name: value for name, equals, value in (t.partition("=") for t in texts) if equals}
    if len(pins) < len(texts):
        raise click.BadParameter("each must be NAME=VALUE, with a name of its own.")
    return pins


one_id = click.argument("sandbox_id", metavar="ID")
scope = _all(
    click.option("--workspace", help="[default: the configuration's]"), frame.timeout_option
)
change = _all(scope, click.option("--wait", is_flag=True, help="Wait until it has taken effect."))
repeatable = click.option("--command-id", help="Repeat with the same id to get the first outcome.")
guard = click.option("--generation", help="Refuse unless this is the current generation.")
runtime_key = click.option(
    "--runtime-key", metavar="KEY", callback=_public_key, help="The runtime's ed25519:... key."
)
terms = _all(
    click.option(
        "--policy", type=click.Path(path_type=Path), callback=_policy, help="The policy document."
    ),
    click.option("--policy-revision", type=int, help="[default: the next]"),
    click.option("--policy-hash", help="An opaque hash of the policy, in 64 hex digits."),
    click.option("--provider-revision", type=int, help="An opaque 64-bit fingerprint."),
    click.option("--config-revision", type=int, help="An opaque 64-bit fingerprint."),
    click.option("--auth-epoch", type=int, help="Counts credential rotations."),
)


@click.group(cls=frame.Group)
def sandbox() -> None:
    """Admit, change and look up sandboxes."""


@sandbox.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@click.option("--generation", default=FIRST_GENERATION, help="Names this run of the sandbox.")
@runtime_key
@click.option("--pin", "pins", multiple=True, callback=_pins, metavar="NAME=VALUE", help="Opaque.")
@terms
@change
@repeatable
def admit(ids: tuple[str, ...], command_id: str | None, **options: Any) -> int:
    """Start sandboxes. With several ids, --json prints a list."""
    if command_id is not None and len(ids) > 1:
        raise click.UsageError("--command-id names one command, so it takes one ID.")
    return _each(ids, Authority.admit, Phase.ACTIVE, command_id=command_id, **options)


@sandbox.command()
@_all(one_id, guard, change, repeatable)
def suspend(sandbox_id: str, **options: Any) -> int:
    """Release a sandbox's session, and keep its terms."""
    return _each([sandbox_id], Authority.suspend, Phase.SUSPENDED, **options)


@sandbox.command()
@_all(one_id, guard, change, repeatable)
def resume(sandbox_id: str, **options: Any) -> int:
    """Give a suspended sandbox a new session."""
    return _each([sandbox_id], Authority.resume, Phase.ACTIVE, **options)


@sandbox.command()
@_all(one_id, terms, guard, change, repeatable)
def revise(sandbox_id: str, **options: Any) -> int:
    """Change a sandbox's policy or credentials.

    With no options, it publishes the same policy under the next revision.
    """
    return _each([sandbox_id], Authority.revise, Phase.ACTIVE, **options)


@sandbox.command()
@_all(one_id, click.option("--generation", help="[default: the current one]"), change)
def revoke(sandbox_id: str, **options: Any) -> int:
    """Stop a generation for good, even before it is admitted."""

    async def revoke_current(authority: Authority, name: str, **given: Any) -> SandboxStatus:
        if "generation" not in given:
            # Asked of the log: a stale Redis could name an old generation, and spare this one.
            try:
                current = (await authority.inspect(name, **given)).generation
            except Refused as refusal:
                if refusal.reason != Reason.UNKNOWN_SANDBOX:
                    raise
                current = None
            given["generation"] = current or FIRST_GENERATION
        return await authority.revoke(name, **given)

    return _each([sandbox_id], revoke_current, Phase.STOPPED, **options)


@sandbox.command()
@_all(one_id, click.option("--generation", help="[default: a new one]"), runtime_key)
@_all(change, repeatable)
def restart(sandbox_id: str, generation: str | None, **options: Any) -> int:
    """Retire the current generation and start another."""
    if generation is None:  # a repeated command id must come with the same generation
        seed = options["command_id"] or secrets.token_hex()
        generation = digest_of(seed.encode(errors="replace")).hex()[:12]
    return _each([sandbox_id], Authority.restart, Phase.ACTIVE, generation=generation, **options)


@sandbox.command()
@_all(one_id, change)
def delete(sandbox_id: str, **options: Any) -> int:
    """End a sandbox. Its id can never be used again."""
    return _each([sandbox_id], Authority.delete, Phase.DELETED, **options)


@sandbox.command()
@_all(one_id, scope)
@click.option("--from-log", is_flag=True, help="Ask the worker, and not Redis.")
def show(sandbox_id: str, from_log: bool, **options: Any) -> int:
    """Show a sandbox's phase, owner and epoch."""

    async def look_up(authority: Authority, name: str, **given: Any) -> SandboxStatus:
        if (status := await authority.lookup(name, **given)) is None:
            raise Refused(Reason.UNKNOWN_SANDBOX, "no sandbox with this id has been admitted")
        return status

    return _each([sandbox_id], Authority.inspect if from_log else look_up, None, **options)


@sandbox.command("list")
@scope
@click.option("--phase", type=click.Choice([phase.value for phase in Phase]), help="Only these.")
@click.option("--all", "everything", is_flag=True, help="Include deleted ids.")
def list_sandboxes(
    workspace: str | None, timeout: float, phase: str | None, everything: bool
) -> None:
    """List a workspace's sandboxes."""
    config = frame.configuration()

    async def fetch() -> list[SandboxStatus]:
        async with Authority.connect(config, timeout=timeout) as authority:
            return await authority.sandboxes(workspace=workspace)

    hidden = None if everything or phase else Phase.DELETED
    statuses = [s for s in frame.run(fetch()) if s.phase != hidden and phase in (None, s.phase)]
    _print([status.model_dump(mode="json") for status in statuses], as_list=True)


def _each(
    ids: "list[str] | tuple[str, ...]",
    act: Callable[..., Awaitable[SandboxStatus]],
    goal: Phase | None,
    *,
    timeout: float,
    wait: bool = False,
    **options: Any,
) -> int:
    """Do one thing to each id at once. Among several, one failure does not hide the others."""
    config = frame.configuration()
    given = {name: value for name, value in options.items() if value is not None}
    workspace = given.setdefault("workspace", config.workspace)
    for name in ids:  # one bad id stops them all, before any is sent
        checked(AboutSandbox, workspace=workspace, sandbox=name)

    async def one(authority: Authority, name: str) -> SandboxStatus | CoordinatorError:
        try:
            status = await act(authority, name, **given)
            settled = status.phase in (Phase.SUSPENDED, Phase.STOPPED, Phase.DELETED)
            if wait and goal and not settled:
                status = await authority.wait_for(name, goal, workspace=workspace)
        except CoordinatorError as error:
            return error
        return status

    async def together() -> list[SandboxStatus | CoordinatorError]:
        async with Authority.connect(config, timeout=timeout) as authority:
            return await asyncio.gather(*(one(authority, name) for name in ids))

    rows, code = [], 0
    for name, result in zip(ids, frame.run(together()), strict=True):
        if isinstance(result, SandboxStatus):
            rows.append(result.model_dump(mode="json"))
            if result.pool is None and goal is not None:
                frame.note(f"{printable(name)} was never admitted. Its removal is on record.")
        elif len(ids) == 1 or isinstance(result, InvalidInput):
            raise result
        else:
            frame.note(f"Error: {printable(name)}: {result}")
            rows.append({"id": name, "workspace": workspace, **frame.describe(result)})
            code = max(code, frame.exit_code(result))
    _print(rows, as_list=len(ids) > 1)
    return code


def _print(rows: list[dict[str, Any]], as_list: bool) -> None:
    if frame.wants_json():
        frame.print_json(rows if as_list else rows[0])
        return
    shown = [row for row in rows if "error" not in row]
    for row in shown:
        row["receipts"] = row["pool"] and ("waived" if row["receipts_waived"] else "required")
    frame.print_table([*COLUMNS[:-1], "receipts", COLUMNS[-1]], shown)
