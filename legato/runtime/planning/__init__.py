"""From nodes to a table of steps: formulas, tasks, their order and their memory."""
