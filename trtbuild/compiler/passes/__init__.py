"""Rewrites in ONNX's own operators, one in each file."""
