"""Damaged models, each made from a seed, and the jobs that must survive them."""

import contextlib
import functools
import math
import random
from pathlib import Path

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

import legato
from legato.table import ROWS

SAMPLES = Path(__file__).parents[1] / "samples"
INTEGERS = [-(2**63), -(2**31), -100, -3, -2, -1, 0, 1, 2, 3, 5, 9, 64, 2**31, 2**40, 2**63 - 1]
FLOATS = [0.0, -1.0, 0.5, 3.0, 1e-30, 1e12, 1e30, math.inf, math.nan]
WORDS = [b"", b"SAME_UPPER", b"VALID", b"reflect", b"linear", b"add", b"none", b"\xff"]
LARGEST_FEED = 2**18


@functools.cache
def samples():
    return [path.read_bytes() for path in sorted(SAMPLES.rglob("*.onnx"))]


def _edit_list(rng, values, choices):
    action = rng.random()
    if not values or action < 0.15:
        values.append(rng.choice(choices))
    elif action < 0.3:
        del values[rng.randrange(len(values))]
    else:
        values[rng.randrange(len(values))] = rng.choice(choices)


def _attribute(rng, model):
    """Change one, or add one that the op's schema has."""
    node = rng.choice(model.graph.node)
    if onnx.defs.has(node.op_type) and rng.random() < 0.4:
        given = {attribute.name for attribute in node.attribute}
        formals = sorted(onnx.defs.get_schema(node.op_type).attributes.items())
        if absent := [(name, int(formal.type)) for name, formal in formals if name not in given]:
            name, kind = rng.choice(absent)
            count = rng.choice([1, 2, 2, 4]) if kind == AttributeProto.INTS else 0
            node.attribute.add(name=name, type=kind, ints=[1] * count)
    if not node.attribute:
        return _wiring(rng, model)
    attribute = rng.choice(node.attribute)
    if rng.random() < 0.1:
        node.attribute.remove(attribute)
    elif attribute.type == AttributeProto.INTS:
        _edit_list(rng, attribute.ints, INTEGERS)
    elif attribute.type == AttributeProto.FLOATS:
        _edit_list(rng, attribute.floats, FLOATS)
    elif attribute.type == AttributeProto.INT:
        attribute.i = rng.choice(INTEGERS)
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = rng.choice(FLOATS)
    elif attribute.type == AttributeProto.STRING:
        attribute.s = rng.choice(WORDS)
    else:
        attribute.type = rng.choice(AttributeProto.AttributeType.values())


def _constant(rng, model):
    tensors = [*model.graph.initializer]
    tensors += [a.t for node in model.graph.node for a in node.attribute if a.HasField("t")]
    if not (tensors := [tensor for tensor in tensors if math.prod(tensor.dims) <= 64]):
        return _attribute(rng, model)
    tensor = rng.choice(tensors)
    array = numpy_helper.to_array(tensor)
    values = array.ravel().tolist()
    _edit_list(rng, values, FLOATS if array.dtype.kind == "f" else INTEGERS)
    with np.errstate(all="ignore"):
        edited = np.array(values).astype(array.dtype)
    edited = edited.reshape(array.shape) if edited.size == array.size else edited
    tensor.CopyFrom(numpy_helper.from_array(edited, tensor.name))


def _input_type(rng, model):
    if not model.graph.input:
        return _constant(rng, model)
    kind = rng.choice(model.graph.input).type.tensor_type
    if rng.random() < 0.3:
        kind.elem_type = rng.choice([1, 2, 3, 6, 7, 8, 9, 10, 11, 13, 14, 16, 17, 22])
        return
    shape = [dim.dim_param or dim.dim_value for dim in kind.shape.dim]
    _edit_list(rng, shape, [0, 1, 2, 3, 7, 12, "other"])
    kind.CopyFrom(helper.make_tensor_type_proto(kind.elem_type, shape).tensor_type)


def _wiring(rng, model):
    node, names = rng.choice(model.graph.node), ["", "new"]
    names += [name for other in model.graph.node for name in other.input]
    _edit_list(rng, node.input if rng.random() < 0.8 else node.output, names)


def _meaning(rng, model):
    if rng.random() < 0.3:
        model.opset_import[0].version = rng.randrange(1, 31)
    else:
        rng.choice(model.graph.node).op_type = rng.choice(ROWS).op


def _bytes(rng, data):
    """Mostly among the nodes, which come first, since any bytes are valid weights."""
    data = bytearray(data)
    at = rng.randrange(min(len(data), rng.choice([2000, 8000, len(data)])))
    at = -1 - at % 300 if rng.random() < 0.1 else at
    if rng.random() < 0.1:
        del data[at : at + rng.choice([1, 4, len(data)])]
    else:
        data[at] = rng.choice([data[at] ^ 1 << rng.randrange(8), rng.randrange(256), 0, 1])
    return bytes(data)


def mutant(seed, share_of_samples=0.2):
    """A damaged sample model or row of the table of ops, as a file's content."""
    rng = random.Random(seed)
    is_sample = rng.random() < share_of_samples
    data = rng.choice(samples()) if is_sample else rng.choice(ROWS).model().SerializeToString()
    if rng.random() < (0.5 if is_sample else 0.15):
        return _bytes(rng, data)
    model = onnx.ModelProto.FromString(data)
    edits = [_attribute] * 3 + [_constant, _input_type] * 2 + [_wiring, _meaning]
    for edit in rng.choices(edits, k=rng.choice([1, 1, 2])):
        edit(rng, model)
    return model.SerializeToString()


def _run(model):
    """On inputs of the declared types. Some integers are out of range for an index."""
    session, rng, feeds = legato.Session(model, threads=1), np.random.default_rng(0), {}
    for x in model.module.graph.inputs:
        shape = [n if isinstance(n, int) else 4 for n in x.known_shape or ()]
        if x.default is None and math.prod(n or 1 for n in shape) <= LARGEST_FEED:
            feeds[x.name] = rng.uniform(0, 3, shape).astype(x.known_dtype)
    session.run(None, feeds)


def _float_inputs(model):
    return [x.name for x in model.module.graph.inputs if x.is_float]


JOBS = {
    "convert": lambda model: model.convert(opset=13, simplify=True).to_onnx(),
    "legalize": lambda model: model.legalize().to_onnx(),
    "grad": lambda model: model.grad(wrt=_float_inputs(model) or None).to_onnx(),
    "run": _run,
}


def finished_jobs(data):
    """The names of those that gave a result. An internal error is raised."""
    try:
        model = legato.load(data)
    except legato.LegatoError:
        return []
    finished = ["load"]
    for name, job in JOBS.items():
        with contextlib.suppress(legato.LegatoError):
            job(model)
            finished.append(name)
    return finished
