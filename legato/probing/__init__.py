"""Finding out what an engine runs correctly, by running it."""
