"""A pair for every tensor, for chips that compute only in integers."""
