"""Parse OpenShell's network policy, and decide requests by it. No I/O."""
