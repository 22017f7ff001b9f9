"""A command imports only what it uses, which is what keeps its start quick."""

import subprocess
import sys

import pytest

import coordinator
from coordinator.cli import COMMANDS, load_command

SLOW = {"aiohttp", "aiokafka", "cryptography", "fastapi", "faust", "opentelemetry", "redis"}
PROXY_EXTRA = {"asyncssh", "h2", "wsproto"}
RUN_COMMAND = "from coordinator.cli import main; main()"


def packages_imported_by(code, *arguments):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    command = [sys.executable, "-c", f"{report}; {code}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {module.partition(".")[0] for module in done.stderr.split()}


@pytest.mark.parametrize("option", ["--version", "--help"])
def test_version_and_help_load_no_command(option):
    imported = packages_imported_by(RUN_COMMAND, option)
    assert "click" in imported
    assert not imported & {*SLOW, "asyncio", "pydantic", "rich", "yaml"}


def test_explaining_a_policy_loads_no_client_or_server(tmp_path):
    (policy := tmp_path / "policy.yaml").write_text(
        "version: 1\nnetwork_policies: {docs: {endpoints: [{host: docs.example.com, port: 443}]}}\n"
    )
    arguments = "policy", "explain", "--ignore-binaries", policy, "GET", "https://docs.example.com/"
    assert not packages_imported_by(RUN_COMMAND, *arguments) & SLOW


def test_a_runtime_can_import_the_fence_without_kafka_or_redis():
    assert not packages_imported_by("from coordinator import Fence") & {"aiokafka", "redis"}


def test_a_runtime_loads_nothing_large():
    code = "import coordinator.cli.runtime, coordinator.proxy.confine.agent; coordinator.Fence"
    large = {*SLOW, "asyncssh", "h2", "msgpack", "pydantic", "rich", "yaml"} - {"cryptography"}
    assert not packages_imported_by(code) & large


def test_every_command_can_show_its_help_without_the_proxy_extra():
    code = "from coordinator.cli import COMMANDS, load_command; list(map(load_command, COMMANDS))"
    assert not packages_imported_by(code) & PROXY_EXTRA


@pytest.mark.parametrize("name", COMMANDS)
def test_the_summary_in_the_help_is_the_commands_own(name):
    command = load_command(name)
    assert (command.name, command.get_short_help_str(200)) == (name, COMMANDS[name][1])


def test_every_public_name_loads_and_no_other_does():
    assert [getattr(coordinator, name).__name__ for name in coordinator.__all__] == (
        coordinator.__all__
    )
    assert set(coordinator.__all__) <= set(dir(coordinator))
    assert not hasattr(coordinator, "Authorty")
