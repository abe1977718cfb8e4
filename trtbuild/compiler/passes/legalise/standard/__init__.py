"""ONNX's operators, in the forms that the back end lacks."""
