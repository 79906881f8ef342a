"""Training heads on the cache, and the runs that result."""
