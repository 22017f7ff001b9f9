import os

from coordinator.dev.local.servers import QUICK_START

os.environ.setdefault("JAVA_TOOL_OPTIONS", QUICK_START)  # also for the stacks that the docs start

pytest_plugins = ["coordinator.chaos.fixtures"]

SLOWEST_FIRST = (
    "tests/real/test_upgrade.py",
    "tests/deploy/test_controller_quickly.py",
    "tests/real/test_docs.py",
    "tests/real/test_confinement.py",
    "tests/real/test_proxy.py",
    "tests/engine/rules/test_machine.py",
    "tests/real/test_audit.py",
    "tests/real/test_chaos.py",
    "tests/clients/",
    "tests/real/",
    "tests/chaos/",
)


def pytest_collection_modifyitems(items):
    """Start the slowest files first, so that no process is left running one alone at the end."""

    def rank(item):
        matches = (n for n, prefix in enumerate(SLOWEST_FIRST) if item.nodeid.startswith(prefix))
        return next(matches, len(SLOWEST_FIRST))

    items.sort(key=rank)
