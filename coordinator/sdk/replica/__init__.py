"""The SDK for a supervisor. `table` decides, with no I/O; `replica` moves the bytes."""
