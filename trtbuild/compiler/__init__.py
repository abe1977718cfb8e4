"""From an ONNX model to the graphs that TensorRT is given. `pipeline` lists the passes."""
