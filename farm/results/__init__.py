"""Looks up stored winners, by kernel, shape, device and version."""
