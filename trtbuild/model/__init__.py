"""ONNX models as files and as graphs: loading, saving and questions about their structure."""
