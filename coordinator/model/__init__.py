"""Every message and stored record, as frozen pydantic models."""
