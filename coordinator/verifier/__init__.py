"""Following the log without leading it, for whoever must authorize an owner."""
