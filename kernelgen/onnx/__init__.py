"""The ONNX front end: from a file to a graph, and from each node to formulas. `reading.Model` is its interface."""
