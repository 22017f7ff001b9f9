"""The demo of `coordinator run`."""
