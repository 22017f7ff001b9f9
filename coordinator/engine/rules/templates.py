"""Let an authority create its own workspaces, from templates that an operator has declared for it.

It chooses only a template and an id. The id must be a UUID, so that it cannot take a name for which
an operator may have configured secrets.
"""

import re

from coordinator.engine.rules import tenants
from coordinator.engine.rules.context import RuleContext, RuleResult, refuse
from coordinator.engine.rules.rows import Workspace
from coordinator.engine.rules.scopes import first_out_of_scope
from coordinator.engine.rules.state import State
from coordinator.protocol import events as e
from coordinator.protocol.commands import CreateWorkspace, DeleteWorkspace
from coordinator.protocol.declaration import WorkspaceTerms
from coordinator.protocol.enums import Reason

DEFAULT_MAX_WORKSPACES = 1000
MAX_WORKSPACES_EVER = 100_000
"""A deleted workspace is remembered for good."""
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_NOT_ITS_OWN = refuse(
    Reason.OUT_OF_SCOPE,
    "an authority needs `templates`, and may create and delete only its own workspaces, "
    "whose ids are lower-case UUIDs",
)


def is_managed_by(state: State, authority: str, workspace: str) -> bool:
    """Say whether the authority may create or delete a workspace with this id."""
    row, terms = state.workspaces.get(workspace), state.authorities.get(authority)
    is_free_or_own = row is None or row.terms.authority == authority
    return bool(terms and terms.templates and is_free_or_own and _UUID.fullmatch(workspace))


def decide(
    context: RuleContext, authority: str, command: CreateWorkspace | DeleteWorkspace
) -> RuleResult:
    state, name = context.state, command.workspace
    if not is_managed_by(state, authority, name):
        return _NOT_ITS_OWN
    if isinstance(command, CreateWorkspace):
        return _create(state, authority, command)
    # In a recovery, the workspace may have been created in the records that were lost.
    if name not in state.workspaces and not context.recovering:
        return _NOT_ITS_OWN
    return tenants.delete_workspace(context, name)


def _create(state: State, authority: str, command: CreateWorkspace) -> RuleResult:
    name, terms = command.workspace, state.authorities[authority]
    if name in state.ended_workspaces:
        return refuse(Reason.OUT_OF_SCOPE, "that workspace was deleted, and never returns")
    if name in state.workspaces:
        return []
    if (template := (terms.templates or {}).get(command.template)) is None:
        known = ", ".join(sorted(terms.templates or ()))
        return refuse(Reason.UNKNOWN_NAME, f"there is no template {command.template}; use {known}")
    own = [each for each in state.workspaces if is_managed_by(state, authority, each)]
    most = DEFAULT_MAX_WORKSPACES if terms.max_workspaces is None else terms.max_workspaces
    if sum(each not in state.ended_workspaces for each in own) >= most:
        return refuse(Reason.QUOTA_EXCEEDED, f"the authority's max_workspaces is {most}")
    if len(own) >= MAX_WORKSPACES_EVER:
        detail = f"an authority may have had {MAX_WORKSPACES_EVER} workspaces; use a new one"
        return refuse(Reason.LIMIT_REACHED, detail)
    made = WorkspaceTerms(authority=authority, namespace_uid=name, **dict(template))
    pools = {each: pool.terms for each, pool in state.pools.items()}
    workspaces = {**state.live_workspaces(), name: Workspace(made)}
    if first_out_of_scope(state, pools, state.authorities, workspaces):
        # The full cause would name another tenant.
        detail = f"pool {template.pool} may not serve it; see its placement, and who else it serves"
        return refuse(Reason.WRONG_PLACEMENT, detail)
    return [e.WorkspaceDeclared(workspace=name, terms=made)]
