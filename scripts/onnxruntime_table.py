"""Print the kernels that the installed onnxruntime registers, as the target `onnxruntime-kernels`.

python scripts/onnxruntime_table.py > legato/legalize/targets/onnxruntime_kernels.toml
"""

import textwrap
from collections import defaultdict

import onnx
import onnxruntime
from onnxruntime.capi import _pybind_state

from legato.ir import dtypes, schemas
from legato.ir.signatures import signature
from legato.legalize.targets.onnxruntime_kernels import NEWEST_OPSET

OPEN_ENDED = 2**31 - 1
ORDINARY = {
    f"tensor({onnx.TensorProto.DataType.Name(dtypes.to_onnx(dtype)).lower()})": dtype
    for dtype in dtypes.ORDINARY
}
HEADER = """\
# What onnxruntime {} has kernels for on the CPU. Written by scripts/onnxruntime_table.py.
#
# OP.N holds from opset N on. It is false if there is no kernel, and otherwise gives, for each type
# variable, the dtypes that the schema allows and the kernels lack.
"""


def serves(kernel, version):
    first, last = kernel.version_range
    return first == version or first < version <= last < OPEN_ENDED


def gaps(schema, kernels):
    """The value of one line."""
    kernels = [kernel for kernel in kernels if serves(kernel, schema.since_version)]
    if not kernels and not (schema.has_function or schema.has_context_dependent_function):
        return "false"
    lacking = {}
    inputs, outputs = signature(schema.name, schema.since_version)
    for variable, allowed, _ in inputs + outputs:
        listed = [kernel.type_constraints.get(variable, ORDINARY) for kernel in kernels]
        have = {ORDINARY[name] for names in listed for name in names if name in ORDINARY}
        if not kernels:  # it runs the op's function, whose own nodes have gaps in other types
            have = {dtypes.FLOAT32, dtypes.INT32, dtypes.INT64, dtypes.BOOL}
        if dtypes.FLOAT32 in have:  # it casts around a float32 kernel
            have.add(dtypes.FLOAT16)
        if missing := sorted(d.name for d in allowed & dtypes.ORDINARY if d not in have):
            lacking[variable] = " ".join(missing)
    return "{" + ", ".join(f'{name} = "{text}"' for name, text in lacking.items()) + "}"


def table():
    kernels = defaultdict(lambda: defaultdict(list))
    for kernel in _pybind_state.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            kernels[kernel.domain][kernel.op_name].append(kernel)
    lines = [HEADER.format(onnxruntime.__version__), "[domains]"]
    for domain in ("ai.onnx.ml", "com.microsoft"):
        names = textwrap.fill(" ".join(sorted(kernels[domain])), 100)
        lines.append(f'"{domain}" = """\n{names}"""')
    lines.append("\n[gaps]")
    for op in sorted({s.name for s in onnx.defs.get_all_schemas() if not s.domain} - {"Constant"}):
        last = "{}"
        for opset in range(schemas.OLDEST_READ, NEWEST_OPSET + 1):
            schema = schemas.schema(op, opset)
            if schema and (value := gaps(schema, kernels[""][op])) != last:
                lines.append(f"{op}.{opset} = {value}")
                last = value
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
