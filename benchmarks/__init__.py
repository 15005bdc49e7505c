"""The measurements behind docs/benchmarks.md. Run each as `python -m benchmarks.NAME`, on an idle machine."""
