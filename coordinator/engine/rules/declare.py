"""Plan the events that make a cell match a declaration: all of the changes, or none.

A key, workspace, authority or quota that a declaration leaves out is kept, unless the operator asks
to prune. The options of a pool or an authority that it lists take their defaults when left out.
Root and cell keys are not declared: they need a root's certificate.
"""

import zlib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from pydantic import BaseModel

from coordinator.engine.rules import templates, tenants, upgrades
from coordinator.engine.rules.context import RuleContext
from coordinator.engine.rules.rows import Workspace
from coordinator.engine.rules.scopes import first_out_of_scope
from coordinator.errors import InvalidInput
from coordinator.protocol import events as e
from coordinator.protocol.codec import decode, encode
from coordinator.protocol.commands import Configure
from coordinator.protocol.declaration import (
    DEFAULTED_LIMITS,
    MAX_DECLARATION_BYTES,
    AuthorityTerms,
    Declaration,
    DeclaredQuota,
    PoolTerms,
    Quota,
    WorkspaceTerms,
)
from coordinator.protocol.enums import Cause, Reason, Role
from coordinator.protocol.keys import PublicKey
from coordinator.protocol.replies import Change, Refusal

API_HOLDER = "api"
MAX_PLAN_BYTES = 3 * 1024 * 1024
"""A plan goes in one batch, which must fit in one Kafka record."""
MAX_KEPT_LISTED = 1000
"""Of each kind. A reply lists what the declaration omits, and must fit in one record too."""


class Plan(NamedTuple):
    events: list[e.Event]
    changes: list[Change]


class _TooLarge(Exception):
    pass


class _BadDeclaration(Exception):
    def __init__(self, detail: str, *path: str) -> None:
        self.refusal = Refusal(reason=Reason.BAD_DECLARATION.value, detail=detail, path=path)


def plan(context: RuleContext, command: Configure, sender: str) -> Plan | Refusal:
    try:
        planner = _Planner(context, _unpack(command.declaration), command.prune, sender)
        planned = planner.run()
    except InvalidInput as error:
        return Refusal(reason=Reason.MALFORMED.value, detail=str(error))
    except _BadDeclaration as bad:
        return bad.refusal
    except _TooLarge:
        detail = f"the changes are over {MAX_PLAN_BYTES} bytes; apply them as several files"
        return Refusal(reason=Reason.LIMIT_REACHED.value, detail=detail)
    return planned


def _unpack(data: bytes) -> Declaration:
    inflater = zlib.decompressobj()
    try:
        packed = inflater.decompress(data, MAX_DECLARATION_BYTES)
    except zlib.error:
        raise InvalidInput("declaration: not zlib data") from None
    if not inflater.eof:
        raise InvalidInput(f"declaration: cut short, or over {MAX_DECLARATION_BYTES} bytes")
    return decode(Declaration, packed)


class _Planner:
    def __init__(self, context: RuleContext, wanted: Declaration, prune: bool, sender: str) -> None:
        self._context, self._state, self._wanted = context, context.state, wanted
        self._prune, self._sender = prune, sender
        self._plan, self._logged_bytes = Plan([], []), 0
        self._kept: Counter[str] = Counter()
        self._authorities = dict(context.state.authorities)
        self._pools = {name: pool.terms for name, pool in context.state.pools.items()}
        self._workspaces = context.state.live_workspaces()

    def run(self) -> Plan:
        state = self._state
        if self._wanted.cell not in (None, state.cell):
            raise _BadDeclaration(f"this is cell {state.cell}", "cell")
        self._declare_authorities()
        self._declare_pools()
        self._declare_workspaces()
        self._remove_the_rest(self._declare_keys())
        if problem := first_out_of_scope(state, self._pools, self._authorities, self._workspaces):
            raise _BadDeclaration(problem[1], "workspaces", problem[0], "pool")
        for kind, count in self._kept.items():
            if count > MAX_KEPT_LISTED:
                rest = f"and {count - MAX_KEPT_LISTED} more"
                self._plan.changes.append(Change(action="keep", kind=kind, name="", detail=rest))
        return self._plan

    def _set(
        self, kind: str, name: str, old: BaseModel | None, new: BaseModel, event: e.Event
    ) -> None:
        if old != new:
            was = dict(_fields(old.model_dump())) if old else {}
            now = dict(_fields(new.model_dump(exclude_defaults=old is None)))
            parts = [
                f"{field}: {was.get(field, 'none')} -> {value}" if old else f"{field}: {value}"
                for field, value in now.items()
                if value != was.get(field, "none" if old else None)
            ]
            self._note("change" if old else "add", kind, name, ", ".join(parts), [event])

    def _note(self, action: str, kind: str, name: str, detail: str, events: list[e.Event]) -> None:
        if action == "keep":
            self._kept[kind] += 1
            if self._kept[kind] > MAX_KEPT_LISTED:
                return
        change = Change(action=action, kind=kind, name=name, detail=detail)
        self._plan.changes.append(change)
        self._plan.events.extend(events)
        if action != "keep":
            self._logged_bytes += sum(len(encode(part)) for part in (change, *events))
        if self._logged_bytes > MAX_PLAN_BYTES:  # stop now, because planning the rest takes seconds
            raise _TooLarge

    def _declare_authorities(self) -> None:
        for name, declared in self._wanted.authorities.items():
            if name in self._state.revoked_authorities:
                raise _BadDeclaration("it was revoked, and never returns", "authorities", name)
            if refusal := upgrades.above_the_level(self._state, declared):
                raise _BadDeclaration(refusal.detail, "authorities", name)
            for each, template in (declared.templates or {}).items():
                if template.pool not in self._pools and template.pool not in self._wanted.pools:
                    path = "authorities", name, "templates", each, "pool"
                    raise _BadDeclaration(f"pool {template.pool} is not declared", *path)
            terms = AuthorityTerms(**declared.model_dump(exclude={"keys"}))
            event = e.AuthorityDeclared(authority=name, terms=terms)
            self._set("authority", name, self._authorities.get(name), terms, event)
            self._authorities[name] = terms

    def _declare_pools(self) -> None:
        for name, declared in self._wanted.pools.items():
            old = self._pools.get(name)
            terms = PoolTerms(**declared.model_dump(exclude={"enrolment_keys"}))
            _unchanged(old, terms, ("placement", "receipts"), "pools", name)
            if terms.broker is not None:
                self._require_authority(terms.broker, "pools", name, "broker")
            self._set("pool", name, old, terms, e.PoolDeclared(pool=name, terms=terms))
            self._pools[name] = terms

    def _declare_workspaces(self) -> None:
        state = self._state
        for name, declared in self._wanted.workspaces.items():
            old, ended = state.workspaces.get(name), state.ended_workspaces.get(name)
            if ended is Cause.WORKSPACE_DELETED:
                raise _BadDeclaration("it was deleted, and never returns", "workspaces", name)
            if ended and state.index.tenants[name].unfinished:
                raise _BadDeclaration(
                    "its sandboxes are still being stopped; try again", "workspaces", name
                )
            if refusal := upgrades.above_the_level(state, declared):
                raise _BadDeclaration(refusal.detail, "workspaces", name)
            quota = self._quota(name, old.terms.quota if old else Quota(), declared.quota)
            terms = WorkspaceTerms(**declared.model_dump(exclude={"quota"}), quota=quota)
            self._require_authority(terms.authority, "workspaces", name, "authority")
            if terms.pool not in self._pools:
                raise _BadDeclaration(
                    f"pool {terms.pool} is not declared", "workspaces", name, "pool"
                )
            was = old.terms if old else None
            fixed = ("namespace_uid",) if ended else ("namespace_uid", "authority")
            _unchanged(was, terms, fixed, "workspaces", name)
            self._set(
                "workspace", name, was, terms, e.WorkspaceDeclared(workspace=name, terms=terms)
            )
            self._workspaces[name] = old.redeclared(terms) if old else Workspace(terms)

    def _quota(self, workspace: str, old: Quota, declared: DeclaredQuota) -> Quota:
        if refusal := upgrades.above_the_level(self._state, declared):
            raise _BadDeclaration(refusal.detail, "workspaces", workspace, "quota")
        limits = {}
        for name, limit in declared:
            if limit is None and not self._prune and (limit := getattr(old, name)) is not None:
                self._note("keep", "quota", workspace, f"{name}: {limit}", [])
            # For a limit that has no default, None means unlimited.
            limits[name] = None if limit == "unlimited" and name not in DEFAULTED_LIMITS else limit
        return Quota(**limits)

    def _require_authority(self, name: str, *path: str) -> None:
        if name in self._state.revoked_authorities:
            raise _BadDeclaration(f"authority {name} was revoked", *path)
        if name not in (self._wanted.authorities if self._prune else self._authorities):
            raise _BadDeclaration(f"authority {name} is not declared", *path)

    def _listed_keys(self) -> Iterator[tuple[Role, str, tuple[str, ...], tuple[str, ...]]]:
        wanted = self._wanted
        yield Role.API, API_HOLDER, wanted.api_keys, ("api_keys",)
        for name, operator in wanted.operators.items():
            yield Role.OPERATOR, name, operator.keys, ("operators", name, "keys")
        for name, authority in wanted.authorities.items():
            yield Role.AUTHORITY, name, authority.keys, ("authorities", name, "keys")
        for name, pool in wanted.pools.items():
            yield Role.ENROLMENT, name, pool.enrolment_keys, ("pools", name, "enrolment_keys")

    def _declare_keys(self) -> set[str]:
        uses = {name: (key.role, key.holder) for name, key in self._state.keys.items()}
        listed = set()
        for role, holder, texts, path in self._listed_keys():
            for number, text in enumerate(texts):
                key = PublicKey.parse(text)
                if key.id in self._state.revoked_keys:
                    raise _BadDeclaration(
                        "this key was revoked, and never returns", *path, str(number)
                    )
                if key.id not in uses:
                    added = e.KeyAdded(key=key.raw, role=role, holder=holder)
                    self._note("add", "key", key.id, f"{role} {holder}", [added])
                elif uses[key.id] != (role, holder):
                    use = " ".join(uses[key.id])
                    raise _BadDeclaration(f"this key already belongs to {use}", *path, str(number))
                uses[key.id] = role, holder
                listed.add(key.id)
        return listed

    def _remove_the_rest(self, listed_keys: set[str]) -> None:
        state, wanted = self._state, self._wanted
        for name, key in state.keys.items():
            if name not in listed_keys and key.role not in (Role.ROOT, Role.CELL):
                if self._prune and name == self._sender:
                    raise _BadDeclaration(
                        "pruning would revoke the key that asks for it", "operators"
                    )
                self._remove("key", name, f"{key.role} {key.holder}", e.KeyRevoked(key=name))
        for name in sorted(state.workspaces.keys() - wanted.workspaces.keys()):
            owner = state.workspaces[name].terms.authority
            stays = not self._prune or owner in wanted.authorities
            if stays and templates.is_managed_by(state, owner, name):
                continue  # its authority made it, so no file lists it
            for event in tenants.delete_workspace(self._context, name):
                self._remove("workspace", name, "and all its sandboxes", event)
            if self._prune:
                self._workspaces.pop(name, None)
        unlisted = state.authorities.keys() - wanted.authorities.keys()
        for name in sorted(unlisted - state.revoked_authorities.keys()):
            self._remove("authority", name, "", e.AuthorityRevoked(authority=name))

    def _remove(self, kind: str, name: str, detail: str, event: e.Event) -> None:
        if self._prune:
            self._note("remove", kind, name, detail, [event])
        else:
            self._note("keep", kind, name, detail, [])


def _unchanged(old: BaseModel | None, new: BaseModel, fields: tuple[str, ...], *path: str) -> None:
    for field in fields if old else ():
        if (was := getattr(old, field)) != getattr(new, field):
            raise _BadDeclaration(f"it is {was}, and cannot change", *path, field)


def _fields(values: dict[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _fields(value, f"{name}.")
        else:
            yield prefix + name, value if isinstance(value, str) else str(value).lower()
