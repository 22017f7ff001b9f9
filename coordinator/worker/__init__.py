"""Run one cell in a worker: follow its log, claim it, and do the leader's I/O.

It sees Kafka and Redis only through `coordinator.transport.ports`, so the real worker, the
simulation and the in-memory cell for tests all run this code.
"""
