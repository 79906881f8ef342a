"""Exporting a run as an ONNX model."""
