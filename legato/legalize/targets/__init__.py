"""Targets: what is legal, and the files that say so."""
