"""Rows for RNN, GRU and LSTM."""

import numpy as np

from legato.table.row import Row, floats, ints


def layer(op, directions=1, lengths=False, states=0, peepholes=False, layout=0, **attributes):
    """Three hidden units over two features."""
    width = 3 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    shapes = [("m", "k", 2) if layout else ("k", "m", 2), (directions, width, 2)]
    shapes += [(directions, width, 3), (directions, 2 * width)]
    state = ("m", directions, 3) if layout else (directions, "m", 3)
    inputs = [floats(*shape, low=-1, high=1) for shape in shapes]
    inputs += [ints("m", dtype=np.int32) if lengths else None, *[floats(*state)] * states]
    inputs += [floats(directions, 9)] * peepholes
    attributes = {"direction": "bidirectional"} | attributes if directions == 2 else attributes
    outputs = 3 if op == "LSTM" else 2
    return Row(op, *inputs, outputs=outputs, opset=14, hidden_size=3, layout=layout, **attributes)


ROWS = [
    layer("RNN", 2, states=1, activations=["Softsign", "Relu"], clip=1.5),
    layer("GRU", states=1, layout=1, tag="batch-first"),
    layer("GRU", lengths=True, states=1, direction="reverse", linear_before_reset=1, clip=1.5),
    layer("LSTM", 2, lengths=True, states=2, peepholes=True, clip=0.9),
    layer("LSTM", input_forget=1, activations=["HardSigmoid", "ScaledTanh", "LeakyRelu"],
          activation_alpha=[0.3, 0.8, 0.1], activation_beta=[0.4, 0.7], tag="coupled"),
]  # fmt: skip
