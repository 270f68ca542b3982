"""Other ways to say an op, for a target that refuses it. A file for each family of ops."""
