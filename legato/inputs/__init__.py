"""A model's inputs: read from a user's files, or generated so that it accepts them."""
