"""The trusted sidecar in a sandbox, through which all of the agent's traffic passes."""
