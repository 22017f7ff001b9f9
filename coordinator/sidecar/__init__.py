"""Offer the replica SDK over gRPC, to a supervisor that is written in any language."""
