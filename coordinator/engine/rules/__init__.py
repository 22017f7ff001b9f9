"""The rules of ownership, with no I/O, clock or randomness.

`decide` answers a command, and `replicas` a report, with events or a refusal. `timers` makes the
events that are due because time has passed or room has come free. `evolve` applies an event to the
state, and is all that a replay runs.
"""
