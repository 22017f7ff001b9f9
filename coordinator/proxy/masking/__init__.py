"""Keep the secrets that a session has sent out of the responses that its agent reads."""
