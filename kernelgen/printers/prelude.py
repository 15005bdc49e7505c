"""The types and helper functions at the top of a source. Only those that it uses are written."""

import functools
from pathlib import Path
from typing import Any

import jinja2

from kernelgen.expr.dtypes import size_of

_SHORT = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u"}


def short_name(dtype: str, lanes: int = 1) -> str:
    """As in f32 or f32x16."""
    kind = dtype.rstrip("0123456789")
    return _SHORT[kind] + dtype.removeprefix(kind) + f"x{lanes}" * (lanes > 1)


def scalar_type(dtype: str) -> str:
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
        return self.prelude.need(helper, name, self, *options)

    def of(self, dtype: str, lanes: int | None = None) -> "Kind":
        return Kind(self.prelude, dtype, lanes or self.lanes)

    @property
    def mask(self) -> "Kind":
        return self.of(f"int{8 * self.size}")


class Prelude:
    """Collects the types and helper functions that a source uses. Each helper is a macro of a template."""

    def __init__(self, *templates: str) -> None:
        self._templates = templates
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
