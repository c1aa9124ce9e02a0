"""Exporting, rewriting and linting ONNX graphs, and building TensorRT engines."""
