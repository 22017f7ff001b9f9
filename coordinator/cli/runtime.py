"""`coordinator runtime` and `run`. Every sandbox pays for what this imports."""

import asyncio
import json
import logging
import os
import re
import shlex
import shutil
import signal
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
import uvloop

from coordinator import Fence, InvalidInput, PublicKey, SigningKey
from coordinator.cli import exit_status
from coordinator.cli.base import FILE, Command, Decorator, Seconds, combine
from coordinator.cli.servers import (
    address_option,
    key_option,
    log,
    raise_file_limit,
    serve_until_stopped,
)
from coordinator.files import write_durably
from coordinator.key_files import read_key
from coordinator.proxy.runtime.agent import Agent, RuntimeOptions
from coordinator.proxy.runtime.hooks import Hooks
from coordinator.proxy.runtime.runtime import Runtime
from coordinator.proxy.runtime.svids import SvidFile, SvidSource, WorkloadApi

_ID = re.compile(r"[^\s\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,256}")


def _argv(_context: object, _option: object, text: str | None) -> list[str]:
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _hook_option(event: str, text: str) -> Decorator:
    return click.option(f"--on-{event}", event, metavar="COMMAND", callback=_argv, help=text)


runtime_options = combine(
    click.argument("sandbox"),
    key_option,
    click.option("--generation", default="1", help="As it was admitted."),
    click.option("--workspace", help="[default: the configuration's, or default]"),
    click.option(
        "--root", "roots", multiple=True, metavar="KEY", help="In place of a configuration."
    ),
    click.option("--cell", default="default", help="With --root."),
    address_option("--listen", "127.0.0.1:7443", "Where its owner dials it."),
    address_option("--proxy", "127.0.0.1:3128", "The agent's HTTP_PROXY and HTTPS_PROXY."),
    click.option("--epoch-file", type=FILE, help="Keeps the highest epoch across restarts."),
    click.option("--svid", "svid_file", type=FILE, help="Holds the sandbox's current JWT-SVID."),
    click.option("--spiffe-socket", type=FILE, help="In place of --svid: the Workload API's."),
    click.option("--spiffe-audience", help="Of the JWT-SVID that it asks for there."),
    click.option("--bundle", "bundle_file", type=FILE, help="Where to keep the agent's CA bundle."),
    click.option(
        "--controller",
        "controllers",
        multiple=True,
        metavar="KEY",
        help="Let this key enrol it. It then makes --key if need be, and takes any generation.",
    ),
    click.option("--token", "token_file", type=FILE, help="With --controller: its pod's token."),
    _hook_option("freeze", "Run when the owner is lost."),
    _hook_option("thaw", "Run when an owner is active."),
    _hook_option("end", "Run before it exits because the run has ended."),
    click.option(
        "--silence",
        "silence_s",
        type=Seconds(0.5, 3600),
        default=10.0,
        help="Freeze when the owner has been silent for this long.",
    ),
    click.option(
        "--hold",
        "hold_s",
        type=Seconds(0, 600),
        default=20.0,
        help="With no owner, hold a new connection this long before it gets a 503.",
    ),
    click.option(
        "--expose",
        "exposed",
        type=click.IntRange(1, 65_535),
        multiple=True,
        metavar="PORT",
        help="Let its authority reach this port on loopback. May be repeated.",
    ),
    click.option(
        "--recovery-window",
        "window_s",
        type=Seconds(1, 86_400),
        help="End the run after this long without an owner.  [default: wait without a limit]",
    ),
)


class _Sandbox:
    """What both commands make of their options."""

    def __init__(
        self,
        sandbox: str,
        key_file: Path,
        generation: str,
        workspace: str | None,
        roots: tuple[str, ...],
        cell: str,
        epoch_file: Path | None,
        controllers: tuple[str, ...],
        **given: Any,
    ) -> None:
        if bool(controllers) != bool(given["token_file"]):
            raise InvalidInput("--controller and --token go together")
        if controllers and not key_file.exists():
            write_durably(key_file, SigningKey.generate().to_pem())
        self.key: SigningKey = read_key(key_file, "the runtime's key")
        if not roots:
            roots, cell, usual = _from_the_configuration()
            workspace = workspace or usual
        workspace = workspace or "default"
        for name, text in (("workspace", workspace), ("sandbox", sandbox)):
            if not _ID.fullmatch(text):
                why = "must be 1 to 256 characters, with no whitespace or control characters"
                raise InvalidInput(f"{name}: {why}")
        self._fence = Fence(
            self.key,
            root=[*map(PublicKey.parse, roots)],
            cell=cell,
            workspace=workspace,
            sandbox=sandbox,
            generation=None if controllers else generation,
            epoch_file=epoch_file,
        )
        hooks = Hooks(*map(given.pop, ("freeze", "thaw", "end")))
        svid = _svid_source(*map(given.pop, ("svid_file", "spiffe_socket", "spiffe_audience")))
        enrolling = [*map(PublicKey.parse, controllers)]
        self.options = RuntimeOptions(hooks=hooks, svid=svid, controllers=enrolling, **given)

    async def serve(self, agent: Agent) -> int:
        runtime, loop = Runtime(self._fence, self.key, agent), asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGUSR1, runtime.suspend)
        loop.add_signal_handler(signal.SIGUSR2, runtime.restore)
        where = self.options.listen, self.options.proxy
        return await runtime.serve(
            partial(log.info, "listening on %s, with the agent's proxy on %s", *where)
        )


def _svid_source(file: Path | None, socket: Path | None, audience: str | None) -> SvidSource:
    if socket is None and audience is None:
        return SvidFile(file) if file else SvidSource()
    if file or not (socket and audience):
        raise InvalidInput("--spiffe-socket and --spiffe-audience go together, and without --svid")
    if not find_spec("spiffe"):
        raise InvalidInput("this needs spiffe: pip install 'sandbox-coordinator[spiffe]'")
    return WorkloadApi(socket, audience)


def _from_the_configuration() -> tuple[tuple[str, ...], str, str]:
    """Return its roots, cell and workspace. A child reads it, since that takes 20 MiB for good."""

    def read() -> None:
        from coordinator.config import Config

        config = Config.load(click.get_current_context().meta.get("coordinator.--config"))
        with os.fdopen(writer, "w") as pipe:
            json.dump([[*map(str, config.roots)], config.cell, config.workspace], pipe)

    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os._exit(exit_status(read))
        finally:
            os._exit(1)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        answer = pipe.read()
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        sys.exit(status)
    roots, cell, workspace = json.loads(answer)
    return tuple(roots), cell, workspace


@click.command(cls=Command)
@runtime_options
def runtime(**given: Any) -> None:
    """Run a sandbox's sidecar: its fence, and its agent's proxy.

    SIGUSR1 suspends it before its memory is saved, and SIGUSR2 restores it afterwards. It exits 1
    when a hook fails, or when a --recovery-window passes without an owner.
    """
    sandbox = _Sandbox(**given)
    serve_until_stopped(sandbox.serve(Agent(sandbox.options)))


@click.command(cls=Command)
@runtime_options
@click.option("--no-exec", is_flag=True, help="Refuse `sandbox exec`, `sandbox forward` and SSH.")
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
def run(command: tuple[str, ...], no_exec: bool, **given: Any) -> int:
    """Run an agent, confined by its sandbox's policy.

    COMMAND starts once an owner is active, is frozen while there is none, and is killed when the
    sandbox is revoked. The exit status is COMMAND's. Otherwise it is `coordinator runtime`.
    """
    if sys.platform != "linux":
        raise InvalidInput("cannot confine an agent: it needs Linux")
    from coordinator.proxy.confine import agent, host

    logging.getLogger("coordinator").setLevel(logging.INFO)
    host.require_support()
    host.protect_this_process()
    sandbox = _Sandbox(**given)
    key, epoch_file, hooks = given["key_file"], given["epoch_file"], sandbox.options.hooks
    config = click.get_current_context().meta.get("coordinator.--config")
    tokens = given["svid_file"], given["token_file"]
    named = key, *tokens, config or os.environ.get("COORDINATOR_CONFIG")
    secret = [Path(each).expanduser() for each in named if each]
    for each in secret:
        if each.is_file() and each.stat().st_nlink > 1:
            raise InvalidInput(f"{each} has another hard link, by which the agent could read it")
    programs = [shutil.which(each[0]) for each in (hooks.freeze, hooks.thaw, hooks.end) if each]
    scripts = filter(os.path.isfile, (*hooks.freeze, *hooks.thaw, *hooks.end))
    read_only = [Path(each) for each in (epoch_file, *programs, *scripts) if each]
    confined = agent.Command(command, secret, read_only, not no_exec, raise_file_limit())

    async def serve() -> int:
        return await sandbox.serve(agent.ConfinedAgent(sandbox.options, confined))

    return uvloop.run(serve())
