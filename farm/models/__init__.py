"""`farm compile`: from an ONNX model to a library that runs without the farm."""
