"""What the coordinator needs of Kafka and Redis, and the adapters that provide it."""
