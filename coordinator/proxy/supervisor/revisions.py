"""Judge a session's open requests and tunnels again under new terms, and cut those that fail."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from coordinator import Terms
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.routes import Route
from coordinator.proxy.policy.rules import Policy
from coordinator.proxy.supervisor.decision_log import Attempt, DecisionLog
from coordinator.proxy.supervisor.dialer import Dialer
from coordinator.proxy.supervisor.throttle import Throttle
from coordinator.proxy.wire.messages import SecretResponse

NO_POLICY = "the sandbox has no policy"


class Revised(NamedTuple):
    before: Terms
    terms: Terms
    policy: Policy | None
    dialer: Dialer

    def route(self, old: Route) -> Route:
        """Return the new route to the addresses that were dialled, or raise `ProxyError`."""
        if self.policy is None:
            raise ProxyError("policy_denied", NO_POLICY)
        self.dialer.check(route := self.policy.route(old.destination, old.addresses, old.program))
        return route

    def require_still_lent(self, secrets: Iterable[SecretResponse]) -> None:
        old, new = self.before.revision, self.terms.revision
        rotated = (old.auth_epoch, old.provider_revision) != (new.auth_epoch, new.provider_revision)
        if any(rotated or not each.labels.items() <= self.terms.labels.items() for each in secrets):
            raise ProxyError("credential_unavailable", "its credentials have changed")


def handled_differently() -> ProxyError:
    return ProxyError("policy_denied", "the new policy would inspect or change it in another way")


Recheck = Callable[[Revised], None]
"""Raises `ProxyError`, or goes over to the new terms."""


class OpenWork:
    def __init__(self, throttle: Throttle, log: DecisionLog) -> None:
        self._throttle, self._log = throttle, log
        self._open: dict[Recheck, tuple[Attempt, asyncio.Task[Any] | None]] = {}

    @contextmanager
    def rechecked(self, recheck: Recheck, attempt: Attempt) -> Iterator[None]:
        """During the block, a revision that fails `recheck` cancels the calling task."""
        self._open[recheck] = attempt, asyncio.current_task()
        try:
            yield
        finally:
            del self._open[recheck]

    async def cut(self, revised: Revised) -> None:
        """Return once everything that the new terms do not allow is closed."""
        cancelled: set[asyncio.Task[Any]] = set()

        def judge(recheck: Recheck) -> None:
            attempt, task = self._open.get(recheck, (None, None))
            if attempt is None or task is None or task in cancelled:
                return
            try:
                recheck(revised)
            except ProxyError as error:
                self._log.ended(attempt)
                why = f"a revision cut it: {error.detail}"
                self._log.denied(attempt, ProxyError(error.code, why, error.rule))
                self._throttle.counts["denials"] += 1
                cancelled.add(task)
                task.cancel()

        for recheck in reversed(list(self._open)):  # a request before its tunnel
            await self._throttle.decide(judge, recheck)
        if cancelled:
            await asyncio.wait(cancelled)
