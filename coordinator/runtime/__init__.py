"""The SDK for the trusted process inside a sandbox."""
