"""What an operator declares about a cell.

Numbers and booleans may be given as text, because a YAML file's scalars are all read as text: that
is what keeps an id such as `007` or `no` as it was typed.
"""

import re
from enum import StrEnum
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from coordinator.protocol.codec import MAX_FIELDS
from coordinator.protocol.levels import LEVEL_2
from coordinator.protocol.limits import Limits
from coordinator.protocol.values import MAX_IDLE_S, Id, KeyText, Model, Name

MAX_DECLARATION_BYTES = 4 * 1024 * 1024
MAX_GRACE_MS = 60 * 60 * 1000
ENTRIES_CHECKED_TOGETHER = 16

Limit = Annotated[int, Field(ge=0, le=10**9)]
Rate = Annotated[int, Field(ge=1, le=10**9)]
Unlimited = Literal["unlimited"]
Keys = Annotated[tuple[KeyText, ...], Field(max_length=16, fail_fast=True)]


def _until_a_mistake(entries: Any, check: ValidatorFunctionWrapHandler) -> Any:
    """Validate a few entries at a time, to stop at the first mistake.

    Pydantic lists every mistake, and a few compressed bytes can hold millions of them.
    """
    if not isinstance(entries, dict):
        return check(entries)
    valid, remaining = {}, iter(entries.items())
    while some := dict(islice(remaining, ENTRIES_CHECKED_TOGETHER)):
        valid.update(check(some))
    return valid


def _number_or_unlimited(given: Any, check: ValidatorFunctionWrapHandler) -> Any:
    """Report a bad limit once, where a union would report it for each of its members."""
    try:
        return check(given)
    except ValidationError as error:
        raise ValueError(f"{error.errors()[0]['msg']}, or `unlimited`") from None


def in_seconds(given: Any) -> Any:
    """Turn a duration such as `90`, `90s`, `15m` or `2h` into a number of seconds."""
    if not isinstance(given, str):
        return given
    if not (found := re.fullmatch(r"([0-9]{1,9}) ?([smhd]?)", given)):
        raise ValueError("must be whole seconds, or a duration such as 90s, 15m, 2h or 1d")
    return int(found[1]) * {"m": 60, "h": 3600, "d": 86_400}.get(found[2], 1)


IdleLimit = Annotated[int, Field(ge=0, le=MAX_IDLE_S), BeforeValidator(in_seconds)]
_SECTION = WrapValidator(_until_a_mistake)
_ONE_ERROR = WrapValidator(_number_or_unlimited)
_Large = Annotated[Annotated[int, Field(ge=0, le=10**12)] | Unlimited, _ONE_ERROR]


class _Declared(Model):
    @model_validator(mode="before")
    @classmethod
    def _few_mistakes(cls, given: Any) -> Any:
        """Cut a long mapping short. No model has this many fields, so it is still refused."""
        too_many = isinstance(given, dict) and len(given) > MAX_FIELDS
        return dict(islice(given.items(), MAX_FIELDS)) if too_many else given


class Placement(StrEnum):
    DEDICATED = "dedicated"
    WORKSPACE = "workspace"
    NODE = "node"
    GATEWAY_GROUP = "gateway-group"
    BROKER = "broker"


_ONLY_FOR = {
    "standby": Placement.DEDICATED,
    "remote_fallback": Placement.NODE,
    "group": Placement.GATEWAY_GROUP,
    "broker": Placement.BROKER,
}


class PoolTerms(_Declared):
    placement: Placement = Placement.WORKSPACE
    receipts: Literal["required", "waived"] = "required"
    standby: bool = False
    remote_fallback: bool = False
    group: Id | None = None
    broker: Id | None = None
    accept_cross_workspace: bool = False
    """The operator accepts that one process will hold several tenants' sessions."""
    failure_budget: Annotated[int, Field(ge=0, le=1000)] = 0
    """How many of its largest replicas the pool must be able to lose."""
    when_short: Literal["degrade", "refuse"] = "degrade"
    rebalance_per_minute: Annotated[int, Field(ge=0, le=6000)] = 0
    outage_grace_ms: Annotated[int, Field(ge=0, le=MAX_GRACE_MS)] = 0

    @property
    def local(self) -> bool:
        """Whether a sandbox prefers, or needs, particular replicas of the pool."""
        return self.placement in (Placement.DEDICATED, Placement.NODE)

    @model_validator(mode="after")
    def _fit_the_placement(self) -> Self:
        for name, placement in _ONLY_FOR.items():
            if getattr(self, name) and self.placement is not placement:
                raise ValueError(f"{name}: only a {placement} pool has it")
        if self.placement is Placement.GATEWAY_GROUP and self.group is None:
            raise ValueError("group: a gateway-group pool must name its group")
        if self.placement is Placement.BROKER and self.broker is None:
            raise ValueError("broker: a broker pool must name its authority")
        if self.placement is Placement.BROKER and not self.accept_cross_workspace:
            raise ValueError("accept_cross_workspace: must be true, as a broker pool mixes tenants")
        if self.outage_grace_ms and self.receipts == "waived":
            raise ValueError("outage_grace_ms: it rests on the fence, so receipts must be required")
        if self.local and self.rebalance_per_minute:
            raise ValueError(f"rebalance_per_minute: a {self.placement} pool cannot rebalance")
        if self.local and self.failure_budget and not self.remote_fallback:
            raise ValueError("failure_budget: these replicas cannot stand in for one another")
        return self


class _DefaultedQuota(_Declared):
    """The limits that apply even when they are not declared."""

    unseen_removals: Annotated[_Large | None, LEVEL_2] = None
    policy_bytes: Annotated[_Large | None, LEVEL_2] = None


DEFAULTED_LIMITS = frozenset(_DefaultedQuota.model_fields)


class Quota(_DefaultedQuota):
    sandboxes: Limit | None = None
    sessions: Limit | None = None
    commands_per_second: Rate | None = None


class WorkspaceTemplate(_Declared):
    pool: Name
    quota: Quota = Quota()
    suspend_after_idle: IdleLimit | None = None


class AuthorityTerms(_Declared):
    group: Id | None = None
    http: bool = False
    """Whether the HTTP API may send commands in its name."""
    templates: Annotated[
        Annotated[dict[Name, WorkspaceTemplate], Field(max_length=16), _SECTION] | None, LEVEL_2
    ] = None
    """It may create workspaces from these, and delete them. Their ids must be UUIDs."""
    max_workspaces: Annotated[Limit | None, LEVEL_2] = None


class WorkspaceTerms(_Declared):
    authority: Id
    namespace_uid: Id
    pool: Name
    quota: Quota = Quota()
    suspend_after_idle: IdleLimit | None = None


class DeclaredQuota(_DefaultedQuota):
    """A limit that is left out stays as it is. `unlimited` removes it."""

    sandboxes: Annotated[Limit | Unlimited, _ONE_ERROR] | None = None
    sessions: Annotated[Limit | Unlimited, _ONE_ERROR] | None = None
    commands_per_second: Annotated[Rate | Unlimited, _ONE_ERROR] | None = None


class DeclaredWorkspace(_Declared):
    authority: Id
    namespace_uid: Id
    pool: Name
    quota: DeclaredQuota = DeclaredQuota()
    suspend_after_idle: Annotated[IdleLimit | None, LEVEL_2] = None


class DeclaredOperator(_Declared):
    keys: Keys


class DeclaredAuthority(AuthorityTerms):
    keys: Keys = ()


class DeclaredPool(PoolTerms):
    enrolment_keys: Keys = ()


class Declaration(_Declared):
    """The contents of `cell.yaml`."""

    # A workspace is two maps and at least 47 bytes, so 4 MiB of them stay within these.
    LIMITS: ClassVar = Limits(containers=180_000, items=600_000, map_entries=90_000)

    version: Annotated[Literal[1], BeforeValidator(lambda value: 1 if value == "1" else value)]
    cell: Name | None = None
    """When given, the file is refused by any other cell."""
    operators: Annotated[dict[Id, DeclaredOperator], _SECTION] = Field(default_factory=dict)
    api_keys: Keys = ()
    authorities: Annotated[dict[Id, DeclaredAuthority], _SECTION] = Field(default_factory=dict)
    pools: Annotated[dict[Name, DeclaredPool], _SECTION] = Field(default_factory=dict)
    workspaces: Annotated[dict[Id, DeclaredWorkspace], _SECTION] = Field(default_factory=dict)
