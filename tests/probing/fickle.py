"""An engine whose flaws show only at some values, or beside some nodes."""

import onnx
import onnxruntime

__version__ = "0.1"


def run(path, feeds):
    model = onnx.load(path)
    makers = {name: node for node in model.graph.node for name in node.output}
    filters = {w.name: w.dims for w in model.graph.initializer}

    def is_size(name):
        maker = makers.get(name)
        return maker is not None and (maker.op_type == "Shape" or any(map(is_size, maker.input)))

    def approximate(node, factor):
        result = node.output[0]
        node.output[0] = f"{result}_exact"
        value = onnx.helper.make_tensor(f"{result}_factor", onnx.TensorProto.FLOAT, [], [factor])
        model.graph.initializer.append(value)
        model.graph.node.append(onnx.helper.make_node("Mul", [*node.output, value.name], [result]))

    for y in model.graph.output:  # as if a Neg had been moved before the Reshape
        maker = makers[y.name]
        is_negated = any(n.op_type == "Neg" and y.name in n.input for n in model.graph.node)
        if maker.op_type == "Reshape" and is_negated:
            model.graph.node.append(onnx.helper.make_node("Identity", maker.input[:1], ["moved"]))
            y.CopyFrom(onnx.helper.make_tensor_value_info("moved", onnx.TensorProto.FLOAT, None))

    for node in list(model.graph.node):
        first = makers.get(node.input[0]) if node.input else None
        if node.op_type == "Gelu":
            node.ClearField("attribute")
            node.attribute.append(onnx.helper.make_attribute("approximate", "tanh"))
        if node.op_type == "Erf" and first and first.op_type == "Div":  # as if fused into a Gelu
            approximate(node, 1.0004)
        if node.op_type == "InstanceNormalization" and not node.attribute:
            node.attribute.append(onnx.helper.make_attribute("epsilon", 1e-6))
        if node.op_type == "Exp":
            approximate(node, 1.0004)
        if node.op_type == "Div" and is_size(node.input[1]):
            node.op_type = "Mul"
        is_fused = first and first.op_type == "Conv" and filters.get(first.input[1]) == [1, 1, 3]
        if node.op_type in ("Add", "Sub") and is_fused:
            node.op_type = "Mul"
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
