"""The table from ONNX's ops to LiteRT's builtins, by family."""
