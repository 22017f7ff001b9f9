"""`coordinator demo`, which runs on real servers and real processes."""
