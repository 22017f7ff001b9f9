"""The SDK for a supervisor. `session_table` decides, with no I/O, and `replica` does the I/O."""
