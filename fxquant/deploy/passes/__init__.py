"""The rewrites of the exported graph, one onnx-ir pass to a file. `cleanup` lists those that all formats share."""
