"""The oracles that give a sample its expected results."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx.reference
import onnxruntime


def onnxruntime_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def on_onnxruntime(model: onnx.ModelProto, feeds: Mapping[str, Any]) -> Any:
    copies = {name: copy.copy(x) for name, x in feeds.items()}  # a batch norm writes to its inputs
    return onnxruntime_session(model).run(None, copies)


def on_reference(model: onnx.ModelProto, feeds: Mapping[str, Any]) -> Any:
    with np.errstate(all="ignore"):
        return onnx.reference.ReferenceEvaluator(model).run(None, dict(feeds))
