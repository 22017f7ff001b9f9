"""Write and read the topic of the proxy's decision records."""
