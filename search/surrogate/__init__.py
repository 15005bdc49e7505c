"""The surrogate model of the `gp` strategy: a Gaussian process, its inputs, its prior and its candidate pool."""
