"""Answering questions about the past from the log alone, with only the root public key."""
