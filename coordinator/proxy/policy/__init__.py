"""OpenShell's network policy: reading it and deciding by it. No I/O."""
