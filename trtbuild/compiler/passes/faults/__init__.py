"""Rewrites around the operators that TensorRT miscomputes or hangs on."""
