"""The trusted sidecar: the agent's only way out."""
