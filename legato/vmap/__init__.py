"""Computing a graph for many samples at once, each along a new first axis."""
