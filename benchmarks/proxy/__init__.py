"""The shared supervisor's benchmarks, on its real processes."""
