"""Tunes a kernel with `dynamic` variables: a few shapes of its range, and then a checked tree that serves them all."""
