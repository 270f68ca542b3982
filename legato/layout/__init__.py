"""The order of tensors' axes: moving Transposes through a graph until the fewest are left.

An *order* says how a tensor of the source is held: as `x.transpose(order)`.
"""
