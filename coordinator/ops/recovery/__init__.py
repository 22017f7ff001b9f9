"""Restart a halted cell whose log cannot be restored in full."""
