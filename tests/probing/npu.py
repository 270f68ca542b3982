"""An engine like an NPU: onnxruntime, at fixed shapes, with every float rounded to float16.

It has no TopK, and leaves Softsign and Sin to the CPU.
"""

import onnx
import onnxruntime

_FLOAT, _HALF = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
_left = []


def nodes_on_cpu():
    return _left


def _round_operands(graph):
    typed = (*graph.input, *graph.value_info, *graph.output)
    floats = {x.name for x in typed if x.type.tensor_type.elem_type == _FLOAT}
    floats |= {x.name for x in graph.initializer if x.data_type == _FLOAT}
    nodes = []

    def rounded(source, name):
        nodes.append(onnx.helper.make_node("Cast", [source], [f"{name}/half"], to=_HALF))
        nodes.append(onnx.helper.make_node("Cast", [f"{name}/half"], [name], to=_FLOAT))
        return name

    for node in graph.node:
        node.input[:] = [rounded(x, f"{x}/{len(nodes)}") if x in floats else x for x in node.input]
        results = floats.intersection(node.output)
        node.output[:] = [f"{y}/exact" if y in results else y for y in node.output]
        nodes.append(node)
        for y in results:
            rounded(f"{y}/exact", y)
    graph.CopyFrom(onnx.helper.make_graph(nodes, "g", graph.input, graph.output, graph.initializer))


def in_halves(model, feeds):
    model = onnx.shape_inference.infer_shapes(model)
    _round_operands(model.graph)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def run(path, feeds):
    model = onnx.load(path)
    sizes = (size for x in model.graph.input for size in x.type.tensor_type.shape.dim)
    if not all(size.HasField("dim_value") for size in sizes):
        raise ValueError("a size is not fixed")
    if any(node.op_type == "TopK" for node in model.graph.node):
        raise ValueError("no TopK")
    _left[:] = [node.output[0] for node in model.graph.node if node.op_type in ("Softsign", "Sin")]
    return in_halves(model, feeds)
