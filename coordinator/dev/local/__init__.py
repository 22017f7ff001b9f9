"""A development stack on loopback: real Kafka, real Redis and workers, with no root or Docker."""
