"""The rewrites of the exported graph, as onnx-ir passes. `cleanup` runs those that all formats share."""
