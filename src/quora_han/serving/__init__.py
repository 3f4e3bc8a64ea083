"""Predictions from a finished model, with nothing but numpy and ONNX Runtime."""
