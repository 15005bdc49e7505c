"""NVIDIA's driver, behind one interface: `libcuda.Driver`, which needs no package, and its subclass on pycuda."""
