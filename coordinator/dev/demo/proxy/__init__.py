"""`coordinator demo --proxy`."""
