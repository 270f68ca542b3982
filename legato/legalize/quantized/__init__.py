"""What keeps a quantized model quantized while it is legalized.

While the graph is replayed, `rewrites.py` says refused quantized ops with QuantizeLinear and
DequantizeLinear, and `weights.py` keeps codes from being folded into floats. Then `restoring.py`
gives the new nodes their Q/DQ pairs.
"""
