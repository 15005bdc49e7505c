"""The measurements behind docs/benchmarks.md. Run each as `python -m benchmarks.SUBJECT.NAME`, on an idle machine."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONFIGS = ROOT / "configs"
KERNELS = ROOT / "benchmarks" / "kernels"
