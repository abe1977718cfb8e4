"""The TensorRT back ends, the builder process and the manifest."""
