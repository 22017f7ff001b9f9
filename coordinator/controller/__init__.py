"""An authority that follows the Sandbox objects of kubernetes-sigs/agent-sandbox."""
