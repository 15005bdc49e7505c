"""The types and helper functions at the top of a source. Only those that it uses are written."""

import functools
from pathlib import Path
from typing import Any

import jinja2

from kernelgen.expr.dtypes import QUARTERS, size_of

_SHORT = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u"}


def short_name(dtype: str, lanes: int = 1) -> str:
    """As in f32 or f32x16."""
    kind = dtype.partition("_")[0].rstrip("0123456789")
    return _SHORT[kind] + dtype.removeprefix(kind) + f"x{lanes}" * (lanes > 1)


def scalar_type(dtype: str) -> str:
    if dtype in QUARTERS:
        return "uint8_t"
    return {"float32": "float", "float64": "double", "float16": "uint16_t", "bfloat16": "uint16_t"}.get(
        dtype, f"{dtype}_t"
    )


@functools.cache
def _macros(template: str) -> Any:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template(template).module


class Kind:
    """One scalar or vector type, as the templates see it. Naming it, or a helper of it, has that written."""

    def __init__(self, prelude: "Prelude", dtype: str, lanes: int) -> None:
        self.prelude, self.dtype, self.lanes, self.size = prelude, dtype, lanes, size_of(dtype)
        self.bytes, self.element, self.is_float = self.size * lanes, scalar_type(dtype), "float" in dtype

    def __str__(self) -> str:
        if self.lanes > 1:
            self("typedef")
        return self.name

    @property
    def name(self) -> str:
        return short_name(self.dtype, self.lanes) if self.lanes > 1 else self.element

    def __call__(self, helper: str, *options: Any) -> str:
        """The helper's name."""
        name = "_".join([short_name(self.dtype, self.lanes), helper, *map(str, options)])
        is_float8 = self.dtype in QUARTERS and helper in ("widen", "narrow")
        return self.prelude.need(helper + "_float8" * is_float8, name, self, *options)

    def of(self, dtype: str, lanes: int | None = None) -> "Kind":
        return Kind(self.prelude, dtype, lanes or self.lanes)

    @property
    def float8(self) -> dict[str, str]:
        """The constants that round a float32's bits to this type. Adding `rounder` rounds a subnormal."""
        kept, bias, largest = (3, 7, 0x7E) if self.dtype == "float8_e4m3fn" else (2, 15, 0x7B)
        dropped, exponent = 23 - kept, 24 - bias - kept
        words = {"offset": (127 - bias << 23) - (1 << dropped - 1) + 1, "least_normal": 128 - bias << 23}
        words |= {"rounder_bits": 127 + exponent << 23, "largest": largest}
        return {name: hex(its) for name, its in words.items()} | {
            "dropped": str(dropped),
            "rounder": f"{2.0**exponent}f",
        }

    @property
    def mask(self) -> "Kind":
        return self.of(f"int{8 * self.size}")


class Prelude:
    """Collects the types and helper functions that a source uses. Each helper is a macro of a template."""

    def __init__(self, *templates: str) -> None:
        self._templates = (*templates, "ranking.jinja")
        self._texts: dict[str, str] = {}

    def need(self, helper: str, name: str | None = None, *arguments: Any) -> str:
        if (name := name or f"kg_{helper}") not in self._texts:
            macro = next(found for each in self._templates if (found := getattr(_macros(each), helper, None)))
            self._texts[name] = str(macro(name, *arguments)).strip()  # after all that it needs
        return name

    def kind(self, dtype: str, lanes: int = 1) -> Kind:
        return Kind(self, dtype, lanes)

    def __str__(self) -> str:
        return "".join(text + "\n" * (1 + ("\n" in text)) for text in self._texts.values())
