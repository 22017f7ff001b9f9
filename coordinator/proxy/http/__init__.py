"""HTTP/1.1 and HTTP/2 behind one interface, for both sides of the proxy."""
