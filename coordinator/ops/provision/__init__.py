"""Set up a deployment: its keys, configuration, topics and ACLs."""
