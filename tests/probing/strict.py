"""An engine that lacks loops and the newer versions of Mul: onnxruntime, but for those."""

import onnx
import onnxruntime


def run(path, feeds):
    model = onnx.load(path)
    ops = {node.op_type for node in model.graph.node}
    if ops & {"LSTM", "Loop", "Scan"} or ("Mul" in ops and model.opset_import[0].version >= 14):
        raise ValueError("not supported")
    return onnxruntime.InferenceSession(path).run(None, feeds)
