"""The log: the rule by which it is read, its first record, and snapshots of it."""
