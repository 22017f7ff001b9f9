"""The two Faust applications: the worker, and the agent that streams the log to a SIEM."""
