"""Triton scripts as people wrote them: runs one, and turns the calls of its kernels into tasks or checks."""
