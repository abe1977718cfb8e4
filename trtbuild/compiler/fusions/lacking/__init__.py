"""Operators that TensorRT lacks and no rewrite does well, for which we have kernels."""
