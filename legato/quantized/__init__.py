"""Quantized weights and layers, whatever their spelling: reading, decoding and encoding them."""
