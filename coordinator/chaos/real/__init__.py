"""Faults for real processes on real Kafka and Redis. None of them needs root."""
