"""Parameter selection: search spaces, point sequences, samplers, and the ranking of results."""
