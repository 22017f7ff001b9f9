"""Running one cell: following its log, claiming it, and moving a leader's bytes.

It sees Kafka and Redis only through `coordinator.transport.ports`, so the worker and the in-memory
cell for tests run this same code.
"""
