"""The executor for a Ray cluster. The coordinator holds a `RayExecutor`; Ray's driver is a child process behind it."""
