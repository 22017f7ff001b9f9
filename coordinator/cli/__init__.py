"""The `coordinator` command."""

import gc
import logging
import os
import sys
from typing import NoReturn

import click

from coordinator.cli import (
    acl,
    api,
    apply,
    audit,
    ca,
    chaos,
    demo,
    doctor,
    init,
    key,
    local,
    plan,
    policy,
    proxy,
    recover,
    replica,
    sandbox,
    serve,
    tenants,
)
from coordinator.cli.frame import Group
from coordinator.cli.output import describe, exit_code, print_json
from coordinator.errors import CoordinatorError, InvalidInput

INTERRUPTED = 130
GC_THRESHOLDS = (50_000, 20, 100)
"""A batch makes thousands of objects that die without the collector. At its default threshold it
would move them all to the old generation, and then walk the whole state again and again."""


@click.group(
    cls=Group,
    commands=[
        *(demo.demo, local.local, init.init, apply.apply, serve.serve, api.api, api.token),
        *(doctor.doctor, acl.acl),
        *(sandbox.sandbox, replica.replica, tenants.pool, tenants.workspace, tenants.authority),
        *(key.key, plan.plan, audit.audit, recover.recover, chaos.chaos),
        *(proxy.runtime, proxy.supervisor, proxy.credentials, ca.ca, policy.policy),
    ],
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
    try:
        code = coordinator.main(prog_name="coordinator", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        code = _fail(InvalidInput(error.format_message()), say=False)
    except click.Abort:
        code = _fail(CoordinatorError("interrupted")) and INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 1
    except CoordinatorError as error:  # before OSError, which a timeout is too
        code = _fail(error)
    except OSError as error:
        code = _fail(InvalidInput(str(error)))
    gc.freeze()  # or the interpreter would take seconds to free a large state on its way out
    sys.exit(code)


def _fail(error: CoordinatorError, say: bool = True) -> int:
    if say:
        click.echo(f"Error: {error}", err=True)
    options = sys.argv[: sys.argv.index("--")] if "--" in sys.argv else sys.argv
    if "--json" in options:
        print_json({"ok": False, **describe(error)})
    return exit_code(error)
