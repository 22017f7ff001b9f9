"""Turn input records into batches for the log, and accepted batches into messages. No I/O.

A record goes one way: `inputs` opens it, `commands` or `reports` decides it, `batch` collects the
results, and `signer` makes the messages once the log has accepted the batch. `leader` calls each
in turn.
"""
