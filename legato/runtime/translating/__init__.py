"""From the nodes of a specialized graph to tasks. Each file registers the ops that it knows."""
