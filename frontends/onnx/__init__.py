"""Reads ONNX."""
