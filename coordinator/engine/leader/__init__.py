"""A cell's leader as a state machine: input records in, one batch and its messages out.

It does no I/O and reads no clock. `coordinator.runner` moves the bytes.
"""
