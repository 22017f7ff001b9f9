"""Show what each revision of one sandbox changed, for `audit history --diff`."""

from difflib import unified_diff

from coordinator.engine.rules.rows import Sandbox
from coordinator.engine.rules.state import State
from coordinator.protocol.events import Event, SandboxAdmitted, SandboxRevised
from coordinator.protocol.values import SandboxKey

MAX_LINES_COMPARED = 5000
"""Comparing takes time in the square of the lines, so a longer policy is shown as replaced."""
_NUMBERS = ("policy_hash", "provider_revision", "config_revision", "auth_epoch")


class RevisionDiffs:
    """Keeps the sandbox's last terms, because the state drops a policy that nothing uses."""

    def __init__(self, key: SandboxKey) -> None:
        self._key, self._name = key, "nothing"
        self._policy: list[str] = []
        self._others: set[str] = set()

    def after(self, state: State, event: Event | None) -> list[str] | None:
        """Return the lines of the diff, if `event` has just set the sandbox's terms."""
        if not isinstance(event, SandboxAdmitted | SandboxRevised) or event.key != self._key:
            return None
        row = state.sandboxes[self._key]
        name, others = f"policy revision {row.revision.policy_revision}", _other_terms(row)
        policy = (state.policy_of(row) or b"").decode(errors="backslashreplace").splitlines()
        lines = [f"-{line}" for line in sorted(self._others - others)]
        lines += [f"+{line}" for line in sorted(others - self._others)]
        if max(len(policy), len(self._policy)) <= MAX_LINES_COMPARED:
            lines += unified_diff(self._policy, policy, self._name, name, lineterm="")
        elif policy != self._policy:
            lines += [f"--- {self._name}", f"+++ {name}", *(f"-{line}" for line in self._policy)]
            lines += [f"+{line}" for line in policy]
        self._name, self._policy, self._others = name, policy, others
        return lines


def _other_terms(row: Sandbox) -> set[str]:
    numbers = {f"{name} {value}" for name in _NUMBERS if (value := getattr(row.revision, name))}
    return numbers | {f"label {key}={value}" for key, value in row.labels}
