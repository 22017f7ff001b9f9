"""The credential service, which gives secrets and certificates to a sandbox's current owner."""
