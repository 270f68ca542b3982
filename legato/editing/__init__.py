"""Editing a user's graph node for node: finding its layers, putting weights in, and LoRA."""
