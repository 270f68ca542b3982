"""Other engines, each run in a process of its own."""
