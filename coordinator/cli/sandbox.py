"""`coordinator sandbox`."""

import secrets
from pathlib import Path
from typing import Any

import click

from coordinator import Authority, Phase, PublicKey, Reason, Refused, SandboxStatus
from coordinator.cli import removals
from coordinator.cli.base import Group, combine, unseen_option
from coordinator.cli.execution import load_config, require_workspace, run_async, timeout_option
from coordinator.cli.per_sandbox import print_statuses, run_for_each, warn_if_stale
from coordinator.files import read_limited
from coordinator.protocol.values import MAX_POLICY_BYTES, digest_of
from coordinator.sdk.authority import FIRST_GENERATION


def _policy(_context: object, _option: object, path: Path | None) -> bytes | None:
    return None if path is None else read_limited(path, MAX_POLICY_BYTES, "the policy")


def _parse_key(_context: object, _option: object, text: str | None) -> PublicKey | None:
    return None if text is None else PublicKey.parse(text)


def _pins(_context: object, _option: object, texts: tuple[str, ...]) -> dict[str, str]:
    pins = {name: value for name, equals, value in (t.partition("=") for t in texts) if equals}
    if len(pins) < len(texts):
        raise click.BadParameter("each must be NAME=VALUE, with a name of its own.")
    return pins


ids_argument = click.argument("ids", metavar="ID...", nargs=-1, required=True)
node_option = click.option("--node", help="Where it runs, for a per-node pool.")
protocol_option = click.option("--protocol", type=int, help="The version that its runtime speaks.")
scope = combine(click.option("--workspace", help="[default: the configuration's]"), timeout_option)
change = combine(
    scope, click.option("--wait", is_flag=True, help="Wait until it has taken effect.")
)
command_id = click.option("--command-id", help="Repeat with the same id to get the first outcome.")
guard_option = click.option("--generation", help="Refuse unless this is the current generation.")
key_option = click.option(
    "--runtime-key", metavar="KEY", callback=_parse_key, help="The runtime's ed25519:... key."
)
terms_options = combine(
    click.option(
        "--policy", type=click.Path(path_type=Path), callback=_policy, help="The policy document."
    ),
    click.option("--policy-revision", type=int, help="[default: the next]"),
    click.option("--policy-hash", help="An opaque hash of the policy, in 64 hex digits."),
    click.option("--provider-revision", type=int, help="An opaque 64-bit fingerprint."),
    click.option("--config-revision", type=int, help="An opaque 64-bit fingerprint."),
    click.option("--auth-epoch", type=int, help="Counts credential rotations."),
)


@click.group(cls=Group)
def sandbox() -> None:
    """Admit, change and look up sandboxes. With several ids, --json prints a list."""


@sandbox.command()
@click.option("--generation", default=FIRST_GENERATION, help="Names this run of the sandbox.")
@combine(ids_argument, key_option, node_option, protocol_option)
@click.option("--pin", "pins", multiple=True, callback=_pins, metavar="NAME=VALUE", help="Opaque.")
@combine(terms_options, change, command_id)
def admit(ids: tuple[str, ...], **options: Any) -> int:
    """Start sandboxes."""
    return run_for_each(ids, Authority.admit, Phase.ACTIVE, **options)


@sandbox.command()
@combine(ids_argument, guard_option, change, command_id)
def suspend(ids: tuple[str, ...], **options: Any) -> int:
    """Release a sandbox's session, and keep its terms."""
    return run_for_each(ids, Authority.suspend, Phase.SUSPENDED, **options)


@sandbox.command()
@combine(ids_argument, guard_option, node_option, change, command_id)
def resume(ids: tuple[str, ...], **options: Any) -> int:
    """Give a suspended sandbox a new session."""
    return run_for_each(ids, Authority.resume, Phase.ACTIVE, **options)


@sandbox.command()
@combine(ids_argument, terms_options, guard_option, change, command_id)
def revise(ids: tuple[str, ...], **options: Any) -> int:
    """Change a sandbox's policy or credentials.

    With no options, it publishes the same policy under the next revision.
    """
    return run_for_each(ids, Authority.revise, Phase.ACTIVE, **options)


@sandbox.command()
@combine(ids_argument, click.option("--generation", help="[default: the current one]"), change)
@combine(command_id, unseen_option)
def revoke(ids: tuple[str, ...], **options: Any) -> int:
    """Stop a generation for good.

    With --unseen it may be one that has not been admitted yet, which then never can be.
    """
    return run_for_each(ids, removals.revoke, Phase.STOPPED, **options)


@sandbox.command()
@combine(ids_argument, click.option("--generation", help="[default: a new one]"), key_option)
@combine(node_option, protocol_option, change, command_id)
def restart(ids: tuple[str, ...], generation: str | None, **options: Any) -> int:
    """Retire the current generation and start another."""
    if generation is None:  # a repeated command id must come with the same generation
        seed = options["command_id"] or secrets.token_hex()
        generation = digest_of(seed.encode(errors="replace")).hex()[:12]
    return run_for_each(ids, Authority.restart, Phase.ACTIVE, generation=generation, **options)


@sandbox.command()
@combine(ids_argument, change, unseen_option)
def delete(ids: tuple[str, ...], **options: Any) -> int:
    """End a sandbox. Its id can never be used again.

    With --unseen it may be one that has not been admitted yet, which then never can be.
    """
    return run_for_each(ids, removals.delete, Phase.DELETED, **options)


@sandbox.command()
@combine(click.argument("sandbox_id", metavar="ID"), scope)
@click.option("--from-log", is_flag=True, help="Ask the worker, and not Redis.")
def show(sandbox_id: str, from_log: bool, **options: Any) -> int:
    """Show a sandbox's phase, owner and epoch."""

    async def look_up(authority: Authority, name: str, **given: Any) -> SandboxStatus:
        if (status := await authority.lookup(name, **given)) is None:
            detail = "no sandbox with this id has been admitted, or it was deleted long ago"
            raise Refused(Reason.UNKNOWN_SANDBOX, f"{detail}; --from-log tells which")
        return status

    return run_for_each([sandbox_id], Authority.inspect if from_log else look_up, None, **options)


@sandbox.command("list")
@scope
@click.option("--phase", type=click.Choice([phase.value for phase in Phase]), help="Only these.")
@click.option("--all", "everything", is_flag=True, help="Include recently deleted ids.")
def list_sandboxes(
    workspace: str | None, timeout: float, phase: str | None, everything: bool
) -> None:
    """List a workspace's sandboxes."""
    config = load_config()

    async def fetch() -> list[SandboxStatus]:
        async with Authority.connect(config, timeout=timeout) as authority:
            statuses = await authority.sandboxes(workspace=workspace)
            if not statuses and workspace is not None:  # a misspelt workspace must not look empty
                await require_workspace(authority, workspace)
            warn_if_stale(authority, config, statuses)
            return statuses

    hidden = None if everything or phase else Phase.DELETED
    statuses = [s for s in run_async(fetch()) if s.phase != hidden and phase in (None, s.phase)]
    print_statuses([status.model_dump(mode="json") for status in statuses], as_list=True)
