"""Check a run against the guarantees, from what its processes observed and from the log.

This package imports nothing else of the coordinator, so that a bug in the engine cannot also hide
itself from the checker. It has its own reader of the log, written from the protocol.
"""
