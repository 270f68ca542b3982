"""Quantized models, as LiteRT's quantized tensors.

`rules/quantized.py` translates a Q/DQ pair into QUANTIZE and DEQUANTIZE, so that a model first
becomes builtins in floats. `rewriting.py` then has those between pairs compute on the codes.
"""
