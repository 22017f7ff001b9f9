"""The operator's way out of a halt, when the log cannot be brought back whole."""
