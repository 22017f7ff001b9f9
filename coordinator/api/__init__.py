"""The HTTP API and its read-only page. Each request first reads the log to its end."""
