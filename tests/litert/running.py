"""Running and reading a `.tflite` file as a user of LiteRT would."""

import numpy as np
import pytest

import legato
from tests import oracles

interpreter = pytest.importorskip("ai_edge_litert.interpreter")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")

_BUILTINS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


class File:
    """One interpreter serves all calls, so each new size is a resize."""

    def __init__(self, path):
        content = path.read_bytes()
        self.size, self.model = len(content), schema.ModelT.InitFromPackedBuf(content)
        self.loaded = interpreter.Interpreter(model_content=content, num_threads=1)
        signature = self.loaded.get_signature_runner()
        self.inputs, self.outputs = signature.get_input_details(), signature.get_output_details()

    def __call__(self, feeds):
        """The signature's own runner cannot hand out an empty result."""
        for name, x in self.inputs.items():
            self.loaded.resize_tensor_input(x["index"], np.shape(feeds[name]), strict=True)
        self.loaded.allocate_tensors()
        for name, x in self.inputs.items():
            self.loaded.set_tensor(x["index"], np.asarray(feeds[name], x["dtype"], order="C"))
        self.loaded.invoke()
        results = self.loaded.get_signature_runner().get_output_details()
        return {name: self._read(y) for name, y in results.items()}

    def _read(self, y):
        is_empty = 0 in y["shape"]
        return np.zeros(y["shape"], y["dtype"]) if is_empty else self.loaded.get_tensor(y["index"])

    @property
    def ops(self):
        """The builtins of the main graph, in order."""
        codes = self.model.operatorCodes
        nodes = self.model.subgraphs[0].operators
        return [_BUILTINS[codes[node.opcodeIndex].builtinCode] for node in nodes]

    @property
    def versions(self):
        return {_BUILTINS[code.builtinCode]: code.version for code in self.model.operatorCodes}


def written(model, folder):
    legato.load(model).save(path := folder / "model.tflite")
    return File(path)


def assert_right(file, source, *trials, tolerance=None):
    """It gives what onnxruntime gives for the source."""
    for feeds in trials:
        results = file(feeds)
        got = [results[y.name] for y in source.graph.output]
        oracles.assert_close(got, oracles.on_onnxruntime(source, feeds), tolerance)
