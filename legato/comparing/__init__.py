"""The comparer, the oracle and the bisection, for all that check their own work."""
