"""`coordinator key`."""

from pathlib import Path
from typing import Literal

import click

from coordinator import InvalidInput, Operator, PublicKey, Reason, Refused, SigningKey
from coordinator.cli import output
from coordinator.cli.base import FILE, UNSEEN_HINT, Group, attribution_options, unseen_option
from coordinator.cli.execution import as_operator, load_config, timeout_option
from coordinator.files import write_durably
from coordinator.key_files import read_key

file_argument = click.argument("file", type=FILE)


@click.group(cls=Group)
def key() -> None:
    """Make, list, certify and revoke keys."""


@key.command()
@file_argument
def generate(file: Path) -> None:
    """Write a new private key with mode 0600, and print its public key."""
    if file.exists():
        raise InvalidInput(f"{file} exists, and a key is never overwritten")
    private = SigningKey.generate()
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_durably(file, private.to_pem())
    _print(private.public)


@key.command()
@file_argument
def show(file: Path) -> None:
    """Print the public key of a private key file."""
    _print(read_key(file, "the key").public)


@key.command("list")
@timeout_option
def list_keys(timeout: float) -> None:
    """List the cell's current keys."""
    keys = as_operator(Operator.describe, timeout).keys
    output.print_rows(["id", "role", "holder", "key"], keys)


@key.command()
@click.argument("public_key", metavar="KEY")
@click.option("--role", type=click.Choice(["cell", "root"]), default="cell", help="What it is.")
@attribution_options
@timeout_option
def certify(public_key: str, role: Literal["cell", "root"], timeout: float) -> None:
    """Add a cell key or a root key, with a certificate signed by keys.root.

    Every other kind of key is added by `coordinator apply`.
    """
    added, root = PublicKey.parse(public_key), load_config().key("root")
    as_operator(lambda operator: operator.certify(added, role, root), timeout)
    output.done(f"Key {added.id} is a {role} key.", id=added.id, role=role)


@key.command()
@click.argument("name", metavar="KEY")
@click.option("--evict", is_flag=True, help="Also evict the replicas that joined with it.")
@unseen_option
@attribution_options
@timeout_option
def revoke(name: str, evict: bool, unseen: bool, timeout: float) -> None:
    """Revoke a key for good. KEY is its id or its public key."""
    key_id = PublicKey.parse(name).id if ":" in name else name

    async def send(operator: Operator) -> None:
        if not unseen and key_id not in [known.id for known in (await operator.describe()).keys]:
            raise Refused(Reason.UNKNOWN_NAME, f"it is not a current key; {UNSEEN_HINT}")
        await operator.revoke_key(key_id, evict=evict)

    as_operator(send, timeout)
    output.done(f"Key {key_id} is revoked.", id=key_id)


def _print(public: PublicKey) -> None:
    output.done(str(public), id=public.id, key=str(public))
