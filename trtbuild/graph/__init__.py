"""Checks and rewrites of the graph, from the loaded model to what TensorRT is given."""
