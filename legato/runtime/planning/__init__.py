"""From tasks to a table of steps: their formulas, their order and their memory."""
