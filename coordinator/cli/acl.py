"""`coordinator acl`."""

import re
import shlex
from collections import defaultdict
from pathlib import Path

import click

from coordinator.cli import output
from coordinator.cli.base import FILE, Command
from coordinator.cli.execution import config_folder, load_config
from coordinator.config import Config
from coordinator.engine.log.genesis import FIRST_HOLDER
from coordinator.ops.provision import acls
from coordinator.ops.provision.acls import Scope
from coordinator.ops.provision.cells import DECLARATION_NAME
from coordinator.protocol.codec import checked, printable
from coordinator.protocol.declaration import Declaration
from coordinator.protocol.values import Id, Model, Name
from coordinator.sdk.cellfile import CellFile


class _Named(Model):
    pool: tuple[Name, ...]
    workspace: tuple[Id, ...]


@click.command(cls=Command)
@click.argument("roles", nargs=-1, type=click.Choice(list(acls.ROLES)), metavar="[ROLE]...")
@click.option("--user", help="One user for all of these roles.  [default: each role's name]")
@click.option("--principal", help="That user's name in Kafka, such as a certificate's subject.")
@click.option(
    "--file",
    "-f",
    type=FILE,
    help="The cell's declaration.  [default: cell.yaml beside the configuration, if it exists]",
)
@click.option("--pool", "pools", multiple=True, help="A pool that the replica role may read.")
@click.option(
    "--workspace", "workspaces", multiple=True, help="A workspace that the authority role may read."
)
def acl(
    roles: tuple[str, ...],
    user: str | None,
    principal: str | None,
    file: Path | None,
    pools: tuple[str, ...],
    workspaces: tuple[str, ...],
) -> None:
    """Print the least Kafka and Redis ACLs for each role. It needs no server.

    \b
    worker     `serve`
    authority  One tenant's gateway
    controller The Kubernetes controller
    operator   An operator's commands, or a gateway for every workspace
    replica    One pool's supervisors
    auditor    `audit`, `usage`, `sandbox requests`, a `Verifier`, and `credentials serve`
    siem       `audit stream`
    usage      `usage serve`
    doctor     `doctor`
    admin      `init`, `recover`, and `audit trim`, `restore` and `diff --repair`

    Each authority and each pool in the declaration gets a user of its own, which reads nothing of
    the others. `api` needs authority and auditor. The Redis rules replace all that a user had, and
    are for one cell, except those of worker, doctor and admin.
    """
    if user is not None and not (roles and re.fullmatch(r"[!-~]{1,256}", user)):
        raise click.UsageError("--user needs roles, and a name of printable ASCII with no space.")
    if principal is not None and not (
        user and principal.isprintable() and 0 < len(principal) <= 1024
    ):
        raise click.UsageError("--principal needs --user, and 1 to 1,024 printable characters.")
    config, documents = load_config(), []
    tenants, own = _tenants(config, file, pools, workspaces)
    users = {
        acls.user_of(config, role, tenant): ((role,), scope)
        for role in roles or acls.ROLES
        for tenant, scope in tenants.get(role, {FIRST_HOLDER: own}).items()
    }
    for name, (held, scope) in ({user: (roles, own)} if user else users).items():
        kafka, redis = acls.kafka_acls(config, held, scope), acls.redis_rules(config, held, scope)
        sentinel = f"on {acls.SENTINEL_RULES}" if config.redis.sentinels else None
        rights = [each._asdict() for each in kafka]
        in_kafka = principal or name
        names = {"user": name, "principal": in_kafka}
        documents.append({**names, "kafka": rights, "redis": redis, "sentinel": sentinel})
        if output.wants_json():
            continue
        set_user = ["redis-cli", "ACL", "SETUSER", name]
        reach = [*scope.pools * ("replica" in held), *scope.workspaces * ("authority" in held)]
        about = f": {printable(' '.join(reach))}" if reach else ""
        lines = [f"# {', '.join(held)}{about}", *acls.kafka_commands(config, in_kafka, kafka)]
        lines.append(shlex.join([*set_user, *redis.split()]))
        if sentinel:
            lines.append(shlex.join([*set_user, *sentinel.split()]) + "  # on each Sentinel")
        click.echo("\n".join(lines) + "\n")
    if output.wants_json():
        output.print_json(documents)
    else:
        output.note("A new Redis user also needs a password: ACL SETUSER NAME '>PASSWORD'.")


def _tenants(
    config: Config, file: Path | None, pools: tuple[str, ...], workspaces: tuple[str, ...]
) -> tuple[dict[str, dict[str, Scope]], Scope]:
    """Return each authority's and each pool's scope, by role, and the scope of a named user.

    What the options do not give is that of the configuration's own workspace.
    """
    checked(_Named, pool=pools, workspace=workspaces)
    beside = config_folder() / DECLARATION_NAME
    file = file or (beside if beside.exists() else None)
    declared = CellFile(file).declaration if file else Declaration(version=1)
    owned: defaultdict[str, list[str]] = defaultdict(list)
    for name, workspace in declared.workspaces.items():
        owned[workspace.authority].append(name)
    home = declared.workspaces.get(config.workspace)
    own = Scope(
        pools or (home.pool if home else FIRST_HOLDER,),
        workspaces or (tuple(owned[home.authority]) if home else (config.workspace,)),
    )
    tenants = {}
    if owned and not workspaces:
        tenants["authority"] = {name: Scope(workspaces=tuple(some)) for name, some in owned.items()}
    if named := pools or declared.pools:
        tenants["replica"] = {name: Scope(pools=(name,)) for name in named}
    return tenants, own
