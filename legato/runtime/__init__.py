"""Legato's own CPU runtime. `docs/architecture.md` defines its words."""
