"""The replica: it governs the traffic of each sandbox that it owns."""
