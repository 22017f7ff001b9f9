"""The interfaces to Kafka and Redis, and the adapters that implement them."""
