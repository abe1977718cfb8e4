"""TensorRT's builder, and the files that it makes of a graph."""
