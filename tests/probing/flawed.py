"""An engine with planted flaws: onnxruntime, but for what follows."""

import os

import onnx
import onnxruntime

__version__ = "0.1"


def run(path, feeds):
    model = onnx.load(path)
    if model.opset_import[0].version > 15 or model.ir_version > 8:
        raise ValueError("too new")
    makers = {name: node.op_type for node in model.graph.node for name in node.output}
    for node in model.graph.node:
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        if node.op_type == "Softplus":
            node.op_type = "Relu"
        if node.op_type == "Conv" and max(attributes.get("dilations", [1])) > 1:
            raise ValueError("no dilations")
        if node.op_type == "Sign":
            os.abort()
        if node.op_type == "Sub" and makers.get(node.input[0]) == "Tanh":  # a bad fusion
            node.op_type = "Add"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
