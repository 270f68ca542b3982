"""8 bits: products that run in integers, and weights that are only stored as bytes."""
