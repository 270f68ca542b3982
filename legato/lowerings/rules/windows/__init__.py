"""Ops over a sliding window: convolution and pooling."""
