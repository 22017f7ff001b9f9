"""`coordinator sandbox`."""

import secrets
from pathlib import Path
from typing import Any

import click

from coordinator import Authority, Phase, PublicKey, SandboxStatus
from coordinator.cli import output, removals, requests, sandbox_access
from coordinator.cli import sandbox_queries as queries
from coordinator.cli.base import Group, attribution_options, combine, unseen_option
from coordinator.cli.per_sandbox import Act, run_for_each
from coordinator.cli.selection import run_for_selected
from coordinator.files import read_limited
from coordinator.protocol.codec import checked, printable
from coordinator.protocol.commands import Revise
from coordinator.protocol.declaration import in_seconds
from coordinator.protocol.values import MAX_POLICY_BYTES, digest_of
from coordinator.sdk.authority import FIRST_GENERATION


def read_policy(_context: object, _option: object, path: Path | None) -> bytes | None:
    return None if path is None else read_limited(path, MAX_POLICY_BYTES, "the policy")


def _parse_key(_context: object, _option: object, text: str | None) -> PublicKey | None:
    return None if text is None else PublicKey.parse(text)


def _parse_duration(_context: object, _option: object, text: str | None) -> Any:
    try:
        return in_seconds(text)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None


def parse_pairs(_context: object, _option: object, texts: tuple[str, ...]) -> dict[str, str]:
    pairs = {name: value for name, equals, value in (t.partition("=") for t in texts) if equals}
    if len(pairs) < len(texts):
        raise click.BadParameter("each must be NAME=VALUE, with a name of its own.")
    return pairs


ids_argument = click.argument("ids", metavar="ID...", nargs=-1, required=True)
node_option = click.option("--node", help="Where it runs, for a per-node pool.")
protocol_option = click.option("--protocol", type=int, help="The version that its runtime speaks.")
targets = combine(
    click.argument("ids", metavar="[ID]...", nargs=-1),
    queries.selector_option,
    click.option("--dry-run", is_flag=True, help="List the sandboxes, and change nothing."),
)
label_option = click.option(
    "--label",
    "labels",
    multiple=True,
    callback=parse_pairs,
    metavar="KEY=VALUE",
    help="May be repeated.",
)
address_option = click.option(
    "--runtime-address", metavar="HOST:PORT", help="Where its owner dials its runtime."
)
idle_option = click.option(
    "--suspend-after-idle",
    metavar="DURATION",
    callback=_parse_duration,
    help="Advise a suspend after this long, such as 90s or 15m. 0 means never.",
)
change = combine(
    queries.scope,
    attribution_options,
    click.option("--wait", is_flag=True, help="Wait until it has taken effect."),
)
command_id = click.option("--command-id", help="Repeat with the same id to get the first outcome.")
guard_option = click.option("--generation", help="Refuse unless this is the current generation.")
key_option = click.option(
    "--runtime-key", metavar="KEY", callback=_parse_key, help="The runtime's ed25519:... key."
)
new_run_options = combine(
    *(ids_argument, click.option("--generation", help="[default: a new one]")),
    *(key_option, address_option, node_option, protocol_option, change),
)
terms_options = combine(
    click.option(
        "--policy",
        type=click.Path(path_type=Path),
        callback=read_policy,
        help="The policy document.",
    ),
    click.option("--policy-revision", type=int, help="[default: the next]"),
    click.option("--policy-hash", help="An opaque hash of the policy, in 64 hex digits."),
    click.option("--provider-revision", type=int, help="An opaque 64-bit fingerprint."),
    click.option("--config-revision", type=int, help="An opaque 64-bit fingerprint."),
    click.option("--auth-epoch", type=int, help="Counts credential rotations."),
)


_ENDED = (Phase.STOPPED, Phase.DELETED)


def _run(
    ids: tuple[str, ...], act: Act, goal: Phase, left_alone: tuple[Phase, ...], **options: Any
) -> int:
    """Act on the ids, or on the selector's matches whose phase is not in `left_alone`."""
    if bool(ids) == (options["selector"] is not None):
        raise click.UsageError("Give either IDs or --selector.")
    if not ids:
        if named := [name for name in ("command_id", "unseen") if options.pop(name, None)]:
            raise click.UsageError(f"--{named[0].replace('_', '-')} takes an ID, not --selector.")
        return run_for_selected(act, goal, left_alone, **options)
    if options.pop("dry_run"):
        output.note("Nothing is changed.")
        scope = {name: options[name] for name in ("workspace", "timeout")}
        return run_for_each(ids, queries.look_up, None, **scope)
    return run_for_each(ids, act, goal, **options)


@click.group(cls=Group)
def sandbox() -> None:
    """Admit, change and look up sandboxes. With several ids, --json prints a list."""


@sandbox.command()
@click.option("--generation", default=FIRST_GENERATION, help="Names this run of the sandbox.")
@combine(ids_argument, key_option, address_option, node_option, protocol_option, label_option)
@click.option(
    "--pin", "pins", multiple=True, callback=parse_pairs, metavar="NAME=VALUE", help="Opaque."
)
@combine(terms_options, idle_option, change, command_id)
def admit(ids: tuple[str, ...], **options: Any) -> int:
    """Start sandboxes."""
    return run_for_each(ids, Authority.admit, Phase.ACTIVE, **options)


@sandbox.command()
@combine(targets, guard_option, change, command_id)
@click.option("--if-idle", is_flag=True, help="Refuse unless it is idle, and cut no request.")
def suspend(ids: tuple[str, ...], if_idle: bool, **options: Any) -> int:
    """Release a sandbox's session, and keep its terms."""
    act: Act = _suspend_if_idle if if_idle else Authority.suspend
    return _run(ids, act, Phase.SUSPENDED, _ENDED, **options)


async def _suspend_if_idle(authority: Authority, name: str, **given: Any) -> SandboxStatus:
    status = await authority.inspect(name, workspace=given["workspace"])
    return await authority.suspend(name, if_idle_since=status.idle_since_ms or 0, **given)


@sandbox.command()
@combine(ids_argument, guard_option, key_option, address_option, node_option, change, command_id)
def resume(ids: tuple[str, ...], **options: Any) -> int:
    """Give a suspended sandbox a new session.

    It may wake at another address, and with another key, which retires the old one. Either also
    gives a running sandbox a new session.
    """
    return run_for_each(ids, Authority.resume, Phase.ACTIVE, **options)


@sandbox.command()
@combine(targets, terms_options, idle_option, label_option)
@click.option("--remove-label", "removed", multiple=True, metavar="KEY", help="May be repeated.")
@combine(guard_option, change, command_id)
def revise(
    ids: tuple[str, ...], labels: dict[str, str], removed: tuple[str, ...], **options: Any
) -> int:
    """Change a sandbox's policy, credentials or labels.

    With no options, it publishes the same policy under the next revision. With --selector, a
    sandbox that already has the given policy is left as it is, so the command can be run again.
    """
    if both := labels.keys() & removed:
        raise click.UsageError(f"Label {min(both)!r} is both set and removed.")
    options["labels"] = {**labels, **dict.fromkeys(removed)} or None
    checked(Revise, workspace="any", sandbox="any", labels=options["labels"])  # for --dry-run too
    options["if_changed"] = not ids and bool(
        options["policy"] is not None or options["policy_hash"]
    )
    return _run(ids, Authority.revise, Phase.ACTIVE, (Phase.DELETED,), **options)


@sandbox.command()
@combine(targets, click.option("--generation", help="[default: the current one]"), change)
@combine(command_id, unseen_option)
def revoke(ids: tuple[str, ...], **options: Any) -> int:
    """Stop a generation for good.

    With --unseen it may be one that has not been admitted yet, which then never can be.
    """
    if options["selector"] is not None and options["generation"] is not None:
        raise click.UsageError("--selector revokes each current generation, and takes no other.")
    return _run(ids, removals.revoke if ids else Authority.revoke, Phase.STOPPED, _ENDED, **options)


@sandbox.command()
@combine(new_run_options, command_id)
def restart(ids: tuple[str, ...], **options: Any) -> int:
    """Retire the current generation and start another.

    A runtime accepts only the generation that it was started as, so give both the same one.
    """
    return _start_generation(ids, Authority.restart, **options)


@sandbox.command()
@new_run_options
def migrate(ids: tuple[str, ...], **options: Any) -> int:
    """Start a new generation in another pool, if `workspace migrate` has bound it to one."""
    return _start_generation(ids, Authority.migrate, **options)


def _start_generation(
    ids: tuple[str, ...], act: Act, generation: str | None, **options: Any
) -> int:
    # A repeated command id must come with the same generation.
    seed = options.get("command_id") or secrets.token_hex()
    made_up = digest_of(seed.encode(errors="replace")).hex()[:12]

    async def act_and_warn(authority: Authority, name: str, **given: Any) -> SandboxStatus:
        status = await act(authority, name, **given)
        if status.generation == made_up and not status.receipts_waived:
            output.note(
                f"Warning: {printable(name)} is now generation {made_up}, which a running runtime "
                f"refuses. Start its runtime with --generation {made_up}."
            )
        return status

    generation = made_up if generation is None else generation
    return run_for_each(ids, act_and_warn, Phase.ACTIVE, generation=generation, **options)


@sandbox.command()
@combine(targets, change, unseen_option)
def delete(ids: tuple[str, ...], **options: Any) -> int:
    """End a sandbox. Its id can never be used again.

    With --unseen it may be one that has not been admitted yet, which then never can be.
    """
    act: Act = removals.delete if ids else Authority.delete
    return _run(ids, act, Phase.DELETED, (Phase.DELETED,), **options)


for query in (
    queries.show,
    queries.list_sandboxes,
    queries.policy,
    queries.watch,
    requests.requests,
):
    sandbox.add_command(query)
for way_in in (sandbox_access.execute, sandbox_access.forward, sandbox_access.ssh_proxy):
    sandbox.add_command(way_in)
