"""The `coordinator` command. A subcommand's module is imported only when it is used."""

import gc
import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import NoReturn

import click

from coordinator.cli.base import Group
from coordinator.errors import CoordinatorError, InvalidInput

COMMANDS = {
    "demo": ("demo", "Watch ownership survive a kill and a pause."),
    "local": ("local", "Run Kafka, Redis and workers on this machine."),
    "init": ("init", "Prepare your own Kafka and Redis."),
    "apply": ("apply", "Declare authorities, keys, pools, workspaces and quotas."),
    "serve": ("serve", "Run a worker in the foreground."),
    "api": ("api", "Serve the HTTP API and the operator's page."),
    "token": ("api", "Print a bearer token for the HTTP API, signed with the authority key."),
    "doctor": ("doctor", "Check a deployment, and say how to fix it."),
    "acl": ("acl", "Print the least Kafka and Redis ACLs for each role."),
    "upgrade": (
        "upgrade",
        "See a cell's format level, and raise it once every process is upgraded.",
    ),
    "sandbox": ("sandbox", "Admit, change and look up sandboxes."),
    "replica": ("replica", "Run, list and retire replicas."),
    "pool": ("tenants", "See each pool's load and health."),
    "workspace": ("tenants", "List, migrate and delete workspaces."),
    "authority": ("tenants", "Revoke a gateway or broker."),
    "key": ("key", "Make, list, certify and revoke keys."),
    "plan": ("plan", "Compare how many sandboxes fit with dedicated and with shared supervisors."),
    "audit": ("audit", "Verify and query the log, from Kafka or from archives."),
    "usage": ("usage", "Show each workspace's active and suspended time, wakes and takeovers."),
    "recover": ("recover", "Start a halted cell again, when its log cannot be restored whole."),
    "chaos": ("chaos", "Check the guarantees under faults."),
    "run": ("runtime", "Run an agent, confined by its sandbox's policy."),
    "runtime": ("runtime", "Run a sandbox's sidecar: its fence, and its agent's proxy."),
    "supervisor": ("proxy", "Run a replica of the shared egress proxy."),
    "credentials": ("proxy", "Give each sandbox's owner its secrets and intermediate CA."),
    "controller": ("controller", "Govern the Sandbox objects of kubernetes-sigs/agent-sandbox."),
    "bootstrap": ("controller", "Make a Helm release's keys, topics and first declaration."),
    "ca": ("ca", "Make and rotate the root that agents trust for intercepted TLS."),
    "policy": ("policy", "Check, explain and extend OpenShell network policies."),
}
"""Each command's module in this package, and the first sentence of its docstring for --help."""
INTERRUPTED = 130
GC_THRESHOLDS = (50_000, 20, 100)
"""A batch makes thousands of short-lived objects that reference counting frees. At its default
thresholds, the collector would promote them all, and then scan the whole state again and again."""


def load_command(name: str) -> click.Command:
    command: click.Command = resolve_name(f"{__name__}.{COMMANDS[name][0]}:{name}")
    return command


class _LazyGroup(Group):
    """A group that holds placeholders for --help, and imports the real command to run it."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        return name, load_command(name) if name else None, rest


@click.group(
    cls=_LazyGroup,
    commands=[click.Command(name, help=summary) for name, (_, summary) in COMMANDS.items()],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="sandbox-coordinator")
def coordinator() -> None:
    """Fenced ownership of sandboxes for shared supervisors, on Kafka and Redis.

    Start with `coordinator demo`, or with `coordinator local up --dir DIR` for a stack to keep.

    Exit codes: 0 done, 1 refused or a check failed, 2 bad usage or input, 3 unavailable or outcome
    unknown.
    """


def main() -> NoReturn:
    gc.set_threshold(*GC_THRESHOLDS)
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    # These log every retry, with a traceback. Our own messages name an outage once.
    for library in ("aiokafka", "faust", "mode"):
        logging.getLogger(library).setLevel(logging.CRITICAL + 1)
    code = exit_status(partial(coordinator.main, prog_name="coordinator", standalone_mode=False))
    gc.freeze()  # or the interpreter would take seconds to free a large state on its way out
    sys.exit(code)


def exit_status(command: Callable[[], int | None]) -> int:
    """Run a command, and report any error that a user can cause."""
    try:
        code = command() or 0
    except click.ClickException as error:
        error.show()
        code = _report(InvalidInput(error.format_message()), already_shown=True)
    except click.Abort:
        _report(CoordinatorError("interrupted"))
        code = INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 1
    except CoordinatorError as error:  # before OSError, which a timeout is too
        code = _report(error)
    except OSError as error:
        code = _report(InvalidInput(str(error)))
    return code


def _report(error: CoordinatorError, already_shown: bool = False) -> int:
    """Print the error, as JSON too if --json was given, and return its exit code."""
    from coordinator.cli.output import describe, exit_code, print_json  # slow to import

    if not already_shown:
        click.echo(f"Error: {error}", err=True)
    options = sys.argv[: sys.argv.index("--")] if "--" in sys.argv else sys.argv
    if "--json" in options:
        print_json({"ok": False, **describe(error)})
    return exit_code(error)
