"""Ed25519 keys, signed frames and JWTs. Nothing here does I/O or reads a clock."""
