"""A shared egress proxy, with its sidecar and its credential service, on the public SDK."""
