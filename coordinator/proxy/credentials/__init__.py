"""The authority's side: secrets and intermediates, for the current owner alone."""
