"""Shapes, their ranges and the files that hold them: plain data, with no ONNX or CUDA."""
