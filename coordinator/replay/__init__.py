"""Read a cell's log and snapshots into its state, for workers, verifiers and auditors alike."""
