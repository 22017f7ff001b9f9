"""Apply the events about keys, pools, authorities, workspaces, policies and the level."""

from typing import assert_never

from coordinator.engine.rules.evolve.invariants import require
from coordinator.engine.rules.rows import Key, Pool, Sandbox, Workspace
from coordinator.engine.rules.state import State
from coordinator.protocol import events as e
from coordinator.protocol.enums import Cause, Phase
from coordinator.protocol.keys import key_id
from coordinator.protocol.levels import LATEST_LEVEL
from coordinator.protocol.values import SandboxKey, digest_of


def apply(state: State, event: e.AnyCellEvent) -> None:
    match event:
        case e.KeyAdded():
            name = key_id(event.key)
            require(name not in state.revoked_keys, "a revoked key returned")
            state.keys[name] = Key(
                event.key, event.role, event.holder, event.certificate, event.serial, event.issuer
            )
        case e.KeyRevoked():
            state.keys.pop(event.key, None)
            state.revoked_keys[event.key] = True
        case e.AuthorityDeclared():
            require(
                event.authority not in state.revoked_authorities, "a revoked authority returned"
            )
            state.authorities[event.authority] = event.terms
        case e.AuthorityRevoked():
            state.revoked_authorities[event.authority] = True
        case e.PoolDeclared():
            pool = state.pools.get(event.pool, Pool(event.terms))
            require(pool.terms.placement is event.terms.placement, "a pool changed its placement")
            state.put_pool(event.pool, pool._replace(terms=event.terms))
        case e.PoolRebalanced():
            state.pools[event.pool] = state.pools[event.pool]._replace(
                rebalanced_at_ms=event.rebalanced_at_ms
            )
        case e.WorkspaceDeclared():
            name, old = event.workspace, state.workspaces.get(event.workspace)
            ended = state.ended_workspaces.get(name)
            require(ended is not Cause.WORKSPACE_DELETED, "a deleted workspace returned")
            state.put_workspace(
                name, old.redeclared(event.terms) if old else Workspace(event.terms), None
            )
        case e.CanarySet():
            terms = state.workspaces[event.workspace].terms
            state.workspaces[event.workspace] = Workspace(terms, event.pool, event.percent)
        case e.WorkspaceEnded():
            row = state.workspaces.get(event.workspace)
            state.put_workspace(event.workspace, Workspace(row.terms) if row else None, event.cause)
            if event.cause is Cause.WORKSPACE_DELETED:  # its own tombstone covers its sandboxes
                state.tombstones.digests.pop(event.workspace, None)
            # A directive needs a sandbox row, so a purge gets one with just a workspace and cause.
            row_of_purge = Sandbox(
                SandboxKey(event.workspace, "*"), Phase.STOPPED, cause=event.cause
            )
            for replica in state.holders[event.workspace]:
                state.add_directive(replica, "purge", row_of_purge)
        case e.PolicyStored():
            state.policies[digest_of(event.document)] = event.document
        case e.LevelRaised():
            require(state.level < event.level <= LATEST_LEVEL, "the level did not rise")
            if state.level < 2:
                deleted = (key for key, row in state.sandboxes.items() if row.goal is Phase.DELETED)
                state.tombstones.recent.update(dict.fromkeys(deleted, state.began_ms or 0))
            state.level = event.level
        case e.DeletionsCompacted():
            for name in event.sandboxes:
                key = SandboxKey(event.workspace, name)
                finished = key in state.tombstones.recent and not state.sandboxes[key].session
                require(finished, "a sandbox was compacted before it was deleted and released")
                state.compact(key)
            if event.refreshed is not None:
                state.put_sandbox(state.sandboxes[SandboxKey(event.workspace, event.refreshed)])
        case e.InputGapFound():
            pass  # only the audit needs it: the batch itself carries the new position
        case _:
            assert_never(event)
