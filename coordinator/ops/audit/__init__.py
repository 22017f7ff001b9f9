"""Verify a cell's log and query its history, with only the root public key."""
