"""ONNX export and runtime: the parts that are common to all tasks."""
