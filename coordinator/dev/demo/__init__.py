"""The story that `coordinator demo` tells, on real servers and real processes."""
