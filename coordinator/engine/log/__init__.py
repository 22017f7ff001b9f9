"""The log: the rule by which it is read, its first record, its snapshots and its recovery."""
