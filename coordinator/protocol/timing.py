"""The durations that a worker decides by, and the checks that they are safe together."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from coordinator.protocol.values import Model

Milliseconds = Annotated[int, Field(ge=1, le=24 * 60 * 60 * 1000)]

DEFAULT_LEASE_MS = 14_000
MIN_LEASE_MS = 1_000
MAX_LEASE_MS = 600_000
MIN_HEARTBEAT_MS = 50
MIN_DRIFT_PERCENT = 0.1
CLAIM_MS = 1_000
"""Allowed for appending a claim and reading up to it."""


def _following(lease_ms: int) -> dict[str, int]:
    # The minimums leave time for work that does not get shorter with the lease.
    return {
        "heartbeat_ms": lease_ms * 3 // 28,
        "drift_ms": max(lease_ms // 100, 20),
        "activation_ms": max(lease_ms * 3 // 14, 1_000),
        "token_ms": max(lease_ms * 5, 300_000),
    }


_DEFAULTS = _following(DEFAULT_LEASE_MS)


class Timing(Model):
    """A duration that is not given is derived from `lease_ms`, unless it has a plain default."""

    lease_ms: Annotated[int, Field(ge=MIN_LEASE_MS, le=MAX_LEASE_MS)] = DEFAULT_LEASE_MS
    heartbeat_ms: Annotated[Milliseconds, Field(ge=MIN_HEARTBEAT_MS)] = _DEFAULTS["heartbeat_ms"]
    drift_ms: Milliseconds = _DEFAULTS["drift_ms"]
    """How far a replica's clock may fall behind a worker's during one lease."""
    activation_ms: Milliseconds = _DEFAULTS["activation_ms"]
    recovery_ms: Milliseconds | None = None
    """Stop a sandbox that has been without an owner for this long. By default it waits."""
    margin_ms: Milliseconds = 1_000
    token_ms: Milliseconds = _DEFAULTS["token_ms"]
    """How long a runtime accepts a new grant."""
    deleted_ms: Milliseconds = 60 * 60 * 1000
    """How long a deleted sandbox keeps its status, before only a hash of its id is kept."""

    @property
    def silence_ms(self) -> int:
        """How long the log or a replica may be silent before it is presumed to have failed."""
        return 3 * self.heartbeat_ms

    @property
    def gather_ms(self) -> int:
        """How long a routine renewal may wait for others to share its batch.

        The wait comes out of the lease, so it is short where the lease has little to spare.
        """
        spare_ms = self.lease_ms - 5 * self.heartbeat_ms
        return max(min(self.heartbeat_ms // 2, spare_ms // 8), self.heartbeat_ms // 32)

    @property
    def takeover_ms(self) -> int:
        """From a worker's last batch until its standby leads and may expire replicas."""
        return self.silence_ms + CLAIM_MS + 3 * self.heartbeat_ms

    @property
    def failover_ms(self) -> int:
        """From an owner's last renewal until its successor is active, if the leader dies too."""
        waiting_ms = self.lease_ms + self.drift_ms + self.takeover_ms
        return waiting_ms + self.activation_ms + self.margin_ms

    @model_validator(mode="before")
    @classmethod
    def _follow_the_lease(cls, given: Any) -> Any:
        try:
            lease_ms = int(given["lease_ms"])
        except (KeyError, TypeError, ValueError, OverflowError):
            return given  # the field's own check names what is wrong
        in_range = MIN_LEASE_MS <= lease_ms <= MAX_LEASE_MS
        return {**_following(lease_ms), **given} if in_range else given

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.lease_ms < 5 * self.heartbeat_ms:
            raise ValueError(
                f"lease_ms ({self.lease_ms}) must be at least 5 times heartbeat_ms "
                f"({self.heartbeat_ms}), or the loss of a worker would stop every session"
            )
        if self.drift_ms * 100 < self.lease_ms * MIN_DRIFT_PERCENT:
            raise ValueError(
                f"drift_ms ({self.drift_ms}) must be at least {MIN_DRIFT_PERCENT}% of lease_ms, "
                "which is how far two NTP-steered clocks can part"
            )
        for name, given_ms in (("recovery_ms", self.recovery_ms), ("token_ms", self.token_ms)):
            if given_ms is not None and given_ms <= self.failover_ms:
                raise ValueError(
                    f"{name} ({given_ms}) must exceed {self.failover_ms}: lease_ms + drift_ms + "
                    f"a worker takeover ({self.takeover_ms}) + activation_ms + margin_ms"
                )
        return self
