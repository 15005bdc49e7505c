"""Plants usual mistakes in sound kernels, and counts those that win."""
