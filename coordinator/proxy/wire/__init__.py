"""The protocol between the runtime, the supervisor and the credential service."""
