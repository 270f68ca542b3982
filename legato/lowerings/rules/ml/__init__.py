"""The classical models of the domain `ai.onnx.ml`."""
