"""Check the guarantees: a simulation, faults on real servers, and one checker for both."""
