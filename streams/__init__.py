"""The worker process: Faust, and the Kafka and Redis plumbing that only a worker needs."""
