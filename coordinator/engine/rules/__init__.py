"""The rules of ownership, with no I/O, clock or randomness.

`decide` answers a command, and `replicas` a report, with events or a refusal. `timers` gives the
events that time and capacity call for. `evolve` applies an event, and is all that a replay runs.
"""
