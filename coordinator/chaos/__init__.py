"""The means to check the guarantees: a simulation, real faults, and a checker for both."""
