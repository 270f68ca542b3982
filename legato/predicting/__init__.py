"""Asking a model about new data: its outputs for each sample, and what they say."""
