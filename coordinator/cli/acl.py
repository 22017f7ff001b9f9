"""`coordinator acl`."""

import re
import shlex

import click

from coordinator.cli import output
from coordinator.cli.base import Command
from coordinator.cli.execution import load_config
from coordinator.ops.provision import acls


@click.command(cls=Command)
@click.argument("roles", nargs=-1, type=click.Choice(list(acls.ROLES)), metavar="[ROLE]...")
@click.option("--user", help="One user for all of these roles.  [default: each role's name]")
@click.option("--principal", help="That user's name in Kafka, such as a certificate's subject.")
def acl(roles: tuple[str, ...], user: str | None, principal: str | None) -> None:
    """Print the least Kafka and Redis ACLs for each role. It needs no server.

    \b
    worker     `serve`
    authority  A gateway, and an operator's commands
    replica    A supervisor
    auditor    `audit`, a `Verifier`, and `credentials serve`
    siem       `audit stream`
    doctor     `doctor`
    admin      `init`, `recover`, and `audit trim`, `restore` and `diff --repair`

    `api` needs authority and auditor. The Redis rules replace all that a user had, and those of
    authority, replica and auditor are for one cell, so each cell needs its own such users.
    """
    if user is not None and not (roles and re.fullmatch(r"[!-~]{1,256}", user)):
        raise click.UsageError("--user needs roles, and a name of printable ASCII with no space.")
    if principal is not None and not (
        user and principal.isprintable() and 0 < len(principal) <= 1024
    ):
        raise click.UsageError("--principal needs --user, and 1 to 1,024 printable characters.")
    config, documents = load_config(), []
    usual = {acls.user_of(config, role): (role,) for role in roles or acls.ROLES}
    users = {user: roles} if user else usual
    for name, held in users.items():
        kafka, redis = acls.kafka_acls(config, held), acls.redis_rules(config, held)
        sentinel = f"on {acls.SENTINEL_RULES}" if config.redis.sentinels else None
        rights = [each._asdict() for each in kafka]
        in_kafka = principal or name
        names = {"user": name, "principal": in_kafka}
        documents.append({**names, "kafka": rights, "redis": redis, "sentinel": sentinel})
        if output.wants_json():
            continue
        set_user = ["redis-cli", "ACL", "SETUSER", name]
        lines = [f"# {', '.join(held)}", *acls.kafka_commands(config, in_kafka, kafka)]
        lines.append(shlex.join([*set_user, *redis.split()]))
        if sentinel:
            lines.append(shlex.join([*set_user, *sentinel.split()]) + "  # on each Sentinel")
        click.echo("\n".join(lines) + "\n")
    if output.wants_json():
        output.print_json(documents)
    else:
        output.note("A new Redis user also needs a password: ACL SETUSER NAME '>PASSWORD'.")
