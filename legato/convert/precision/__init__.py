"""`--dtype`: another floating-point type."""
