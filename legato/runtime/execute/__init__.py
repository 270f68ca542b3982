"""Running a table of steps on several threads."""
