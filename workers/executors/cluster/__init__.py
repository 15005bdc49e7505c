"""The executor for a Ray cluster. The coordinator holds `RayExecutors`; Ray's driver is a child process behind it."""
