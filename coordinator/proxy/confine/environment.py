"""The environment variables that an agent starts with."""

import os
import pwd
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.runtime.variables import agent_variables

PLACEHOLDER = "openshell:resolve:env:"


def variables(proxy: Destination, bundle: Path, keys: Iterable[str], user: int) -> dict[str, str]:
    """The runtime's own settings are left out, because they may hold passwords."""
    given = {name: text for name, text in os.environ.items() if not name.startswith("COORDINATOR_")}
    if user != os.getuid():
        with suppress(KeyError):
            entry = pwd.getpwuid(user)
            given |= {"HOME": entry.pw_dir, "USER": entry.pw_name, "LOGNAME": entry.pw_name}
    return given | agent_variables(str(proxy), bundle) | {key: PLACEHOLDER + key for key in keys}
