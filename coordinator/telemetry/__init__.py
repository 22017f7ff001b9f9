"""Where a long-running command sends its traces, metrics and logs."""
