"""Fuzzing every decoder that faces the network. `python -m tests.fuzz` runs it for longer."""
