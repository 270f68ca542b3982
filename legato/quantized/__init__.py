"""Quantized weights and layers, whatever their spelling: reading, decoding and encoding them.

`formats.py` is the table of quantized ops, and `operands.py` reads a node or a graph by it. The
arithmetic of each way to store a tensor is in `linear.py`, `blocks.py` and `gguf.py`.
"""
