"""Events that change the cell itself: keys, pools, authorities and workspaces."""

from coordinator.engine.rules.evolve.invariants import applies, require
from coordinator.engine.rules.rows import Key, Pool, Sandbox, Workspace
from coordinator.engine.rules.state import State
from coordinator.protocol import events as e
from coordinator.protocol.enums import Cause, Phase
from coordinator.protocol.keys import key_id
from coordinator.protocol.values import SandboxKey, digest_of


@applies
def _key_added(state: State, event: e.KeyAdded) -> None:
    name = key_id(event.key)
    require(name not in state.revoked_keys, "a revoked key returned")
    state.keys[name] = Key(
        event.key, event.role, event.holder, event.certificate, event.serial, event.issuer
    )


@applies
def _key_revoked(state: State, event: e.KeyRevoked) -> None:
    state.keys.pop(event.key, None)
    state.revoked_keys[event.key] = True


@applies
def _authority_declared(state: State, event: e.AuthorityDeclared) -> None:
    require(event.authority not in state.revoked_authorities, "a revoked authority returned")
    state.authorities[event.authority] = event.terms


@applies
def _authority_revoked(state: State, event: e.AuthorityRevoked) -> None:
    state.revoked_authorities[event.authority] = True


@applies
def _pool_declared(state: State, event: e.PoolDeclared) -> None:
    old = state.pools.get(event.pool, Pool(event.terms))
    require(old.terms.placement is event.terms.placement, "a pool changed its placement")
    state.put_pool(event.pool, old._replace(terms=event.terms))


@applies
def _pool_rebalanced(state: State, event: e.PoolRebalanced) -> None:
    state.pools[event.pool] = state.pools[event.pool]._replace(
        rebalanced_at_ms=event.rebalanced_at_ms
    )


@applies
def _workspace_declared(state: State, event: e.WorkspaceDeclared) -> None:
    name, old = event.workspace, state.workspaces.get(event.workspace)
    ended = state.ended_workspaces.get(name)
    require(ended is not Cause.WORKSPACE_DELETED, "a deleted workspace returned")
    state.put_workspace(name, old.redeclared(event.terms) if old else Workspace(event.terms), None)


@applies
def _canary_set(state: State, event: e.CanarySet) -> None:
    terms = state.workspaces[event.workspace].terms
    state.workspaces[event.workspace] = Workspace(terms, event.pool, event.percent)


@applies
def _workspace_ended(state: State, event: e.WorkspaceEnded) -> None:
    row = state.workspaces.get(event.workspace)
    state.put_workspace(event.workspace, Workspace(row.terms) if row else None, event.cause)
    # A directive is kept with a sandbox. This one needs only its workspace and the cause.
    carrier = Sandbox(SandboxKey(event.workspace, "*"), Phase.STOPPED, cause=event.cause)
    for replica in state.holders[event.workspace]:
        state.add_order(replica, "purge", carrier)
        state.put_replica(state.replicas[replica])  # marks it as having something to be told


@applies
def _policy_stored(state: State, event: e.PolicyStored) -> None:
    state.put_policy(digest_of(event.document), event.document)


@applies
def _input_gap_found(state: State, event: e.InputGapFound) -> None:
    """For the audit alone: the batch carries the new position."""
