"""The Redis adapters."""
