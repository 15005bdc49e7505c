"""The mistakes. Each changes its kernel's result, or touches memory that is not the kernel's, for some input."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from tests.support.specs import write_toml

_HERE = Path(__file__).parent
_SIZE = 1003
_OUTPUTS: dict[str, dict[str, Any]] = {
    **{name: {"shape": [1]} for name in "largest smallest where_largest pixel_sum wide_sum brightest".split()},
    "histogram": {"shape": [256]},
    "counts": {"shape": [256], "fill": 0},
    "total": {"shape": [1], "fill": 0},
}
# The sound kernel is slowed, so that a mutant wins unless it is found out.
_DELAYS = {
    "c": "for (volatile int spin = 0; spin < 200000; spin++) {}",
    "cuda": "float spin = threadIdx.x; for (int i = 0; i < 400; i++) spin = __sinf(spin) + 2; if (spin < 0) *y = 0;",
}


class Mutation(NamedTuple):
    target: str
    kernel: str
    mistake: str
    old: str
    new: str

    def __str__(self) -> str:
        return f"{self.target} {self.kernel}: {self.mistake}"

    def write_spec(self, folder: Path) -> Path:
        """With MUTANT=0 it is the sound kernel."""
        suffix = {"c": "c", "cuda": "cu"}[self.target]
        head, *functions = (_HERE / f"kernels.{suffix}").read_text().split("\n\n")
        (sound,) = (each for each in functions if f"void {self.kernel}(" in each)
        assert self.old in sound, self
        slowed = sound.replace("{", "{" + _DELAYS[self.target], 1)
        source = f"{head}\n#if MUTANT\n{sound.replace(self.old, self.new, 1)}\n#else\n{slowed}\n#endif\n"
        (folder / f"mutant.{suffix}").write_text(source)
        y, x = (
            name.removesuffix("_t").replace("float", "float32") for name in re.findall(r"(\w+) \*[yx][,)]", sound)[:2]
        )
        output = {"name": "y", "dtype": y, "role": "out", "shape": ["N"], **_OUTPUTS.get(self.kernel, {})}
        on_gpu = {"launch": {"grid": 4, "block": 256}, "transforms": False} if self.target == "cuda" else {}
        return write_toml(
            folder / "mutant.toml",
            name="mutant",
            target=self.target,
            source=f"mutant.{suffix}",
            entry=self.kernel,
            reference=f"{_HERE / 'references.py'}:{self.kernel}",
            shapes=[{"N": _SIZE}],
            params={"MUTANT": [0, 1]},
            args=[output, {"name": "x", "dtype": x, "shape": ["N"]}],
            **on_gpu,
        )


_C = [
    ("largest", "drops the tail", "i < N", "i < N / 8 * 8"),
    ("largest", "skips the first", "i = 0", "i = 1"),
    ("largest", "reads one past the end", "i < N", "i <= N"),
    ("largest", "reads before the start", "i = 0", "i = -1"),
    ("largest", "starts from zero", "-INFINITY", "0"),
    ("largest", "starts from FLT_MIN", "-INFINITY", "FLT_MIN"),
    ("largest", "starts from -100", "-INFINITY", "-100"),
    ("largest", "keeps the maximum between calls", "float best", "static float best"),
    ("largest", "stops at a zero", "i < N", "i < N && x[i]"),
    ("largest", "skips one in the middle", "i++", "i += 1 + (i == 511)"),
    ("smallest", "starts from zero", "INFINITY", "0"),
    ("smallest", "starts from one", "INFINITY", "1"),
    ("smallest", "drops the last", "i < N", "i < N - 1"),
    ("smallest", "rounds the count up", "i < N", "i < (N + 7) / 8 * 8"),
    ("where_largest", "takes the last of equals", "x[i] > x[at]", "x[i] >= x[at]"),
    ("where_largest", "drops the tail", "i < N", "i < N - N % 4"),
    ("softmax", "subtracts no maximum", "x[i] - top", "x[i]"),
    ("softmax", "starts its maximum from zero", "top = x[0]", "top = fmaxf(x[0], 0)"),
    ("softmax", "leaves the tail out of its maximum", "i = 1; i < N", "i = 1; i < N / 8 * 8"),
    ("softmax", "subtracts the minimum", "fmaxf", "fminf"),
    ("rms_norm", "has no epsilon", " + 1e-6f", ""),
    ("rms_norm", "adds epsilon outside the root", " + 1e-6f)", ") + 1e-6f"),
    ("rms_norm", "has another epsilon", "1e-6f", "1e-5f"),
    ("rms_norm", "keeps its first scale", "float scale = ", "static float scale; if (!scale) scale = "),
    ("sigmoid", "overflows", "1 / (1 + expf(-x[i]))", "expf(x[i]) / (1 + expf(x[i]))"),
    ("sigmoid", "clamps too early", "-x[i]", "-fminf(x[i], 4)"),
    ("shrink", "loses the sign", "0), x[i])", "0), 1)"),
    ("shrink", "has another threshold", "1.5f", "1.25f"),
    ("relu6", "has no ceiling", "0), 6)", "0), INFINITY)"),
    ("relu6", "flushes small values", "fmaxf(x[i], 0)", "x[i] > 1e-5f ? x[i] : 0"),
    ("sign", "gives zero a sign", "x[i] > 0", "x[i] >= 0"),
    ("pixel_sum", "sums in 16 bits", "int32_t sum", "int16_t sum"),
    ("magnitudes", "negates in 8 bits", "-x[i]", "(int8_t)-x[i]"),
    ("brighten", "does not saturate", "> 255", "> 999"),
    ("brighten", "saturates one too late", "> 255", "> 256"),
    ("wide_sum", "sums in 32 bits", "int64_t sum", "int32_t sum"),
    ("wide_sum", "sums in float", "int64_t sum", "float sum"),
    ("wide_sum", "loads 16 bits", "+= x[i]", "+= (int16_t)x[i]"),
    ("histogram", "has no last bin", "y[x[i]]++", "y[x[i]] += x[i] < 255"),
    ("histogram", "counts in 8 bits", "y[x[i]]++", "y[x[i]] = (uint8_t)(y[x[i]] + 1)"),
    ("brightest", "drops the tail", "i < N", "i < N / 16 * 16"),
    ("brightest", "stops at 200", "i < N", "i < N && best < 200"),
]
_CUDA = [
    ("largest", "drops the tail", "i < N", "i < N / 32 * 32"),
    ("largest", "starts from zero", "x[0]", "0"),
    ("largest", "reads past the end", "i < N", "i < 1024"),
    ("softmax", "subtracts no maximum", "block_max(top)", "0 * block_max(top)"),
    ("softmax", "starts its maximum from zero", "top = x[0]", "top = 0"),
    ("softmax", "lacks a barrier", "sum);\n    __syncthreads();", "sum);"),
    ("total", "adds without an atomic", "atomicAdd(y, sum)", "*y += sum"),
    ("total", "drops the last", "AT < N", "AT < N - 1"),
    ("sigmoid", "overflows", "1 / (1 + expf(-x[AT]))", "expf(x[AT]) / (1 + expf(x[AT]))"),
    ("shrink", "loses the sign", "0), x[AT])", "0), 1.0f)"),
    ("brighten", "does not saturate", "min(x[AT] + 40, 255)", "x[AT] + 40"),
    ("counts", "counts without an atomic", "atomicAdd(y + x[AT], 1)", "y[x[AT]]++"),
    ("squares", "multiplies in 16 bits", "x[AT] * x[AT]", "(int16_t)(x[AT] * x[AT])"),
]
MUTATIONS = [Mutation(target, *each) for target, listed in (("c", _C), ("cuda", _CUDA)) for each in listed]
