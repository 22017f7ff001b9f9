"""The HTTP API and its read-only page. Every read is from the log, as of the request."""
