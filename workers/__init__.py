"""Build and measure one candidate on one device, and spread that work over workers."""
