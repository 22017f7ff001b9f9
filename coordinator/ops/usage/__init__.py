"""Work out each workspace's usage from the log, and store and read the rows."""
