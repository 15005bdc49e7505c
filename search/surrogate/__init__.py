"""The Gaussian process behind `gp`: its inputs, its fit, what it takes from history, and whom it scores."""
