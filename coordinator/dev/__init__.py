"""Tools for development: the local stack and the demos."""
