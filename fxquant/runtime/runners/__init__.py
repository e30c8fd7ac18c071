"""One interface over the runtimes that execute ONNX models."""
