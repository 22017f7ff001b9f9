"""The rules of ownership, with no I/O, clock or randomness.

`sandboxes`, `sessions` and `replicas` answer a message with events or a refusal. `timers` and
`placement` give the events that time and capacity call for. `evolve` applies an event, and is all
that a replay runs.
"""
