"""Judging a run from what its parties observed, and from the log.

This package imports nothing else of the coordinator, so that a mistake in the core cannot excuse
itself. It has its own reader of the log, written from the protocol.
"""
