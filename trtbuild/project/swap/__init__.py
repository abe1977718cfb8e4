"""`trtbuild.InferenceSession`, which takes the place of ONNX Runtime's."""
