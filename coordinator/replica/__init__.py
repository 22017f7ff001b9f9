"""The SDK for a supervisor. `ledger` decides, with no I/O; `replica` moves the bytes."""
