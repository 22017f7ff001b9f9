"""A shared egress proxy, with its sidecar and its credential service, built on the public SDK."""
