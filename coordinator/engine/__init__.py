"""Every decision that a cell makes, as pure functions with no I/O, clock or randomness."""
