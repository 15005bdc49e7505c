"""Prints the calls that drive sm_90's asynchronous units, and the tensor maps that a kernel takes for them."""

from collections.abc import Sequence

from kernelgen.expr.division import floordiv
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.nodes import ZERO, Const, Expr, Load, Op, load
from kernelgen.ir.statements import Call, Stmt
from kernelgen.ir.tensor_maps import TENSOR_MAP, TensorMap
from kernelgen.ir.walk import statements
from kernelgen.printers.gpu import GpuWriter
from kernelgen.printers.prelude import Prelude, scalar_type

PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "int8": "s8", "uint8": "u8", "float32": "tf32"}
PTX_TYPES |= {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
_PLAIN = {
    *("initialize_mbarrier", "publish_mbarriers", "await_mbarrier", "arrive", "arrive_in_block", "expect_bytes"),
    *("proxy_fence", "cluster_barrier", "commit_products", "await_tile_stores"),
}
_WITH_IMMEDIATE = {"give_registers", "take_registers", "await_products", "await_tile_reads"}
_BUILT_IN = {"warp_barrier": "__syncwarp();", "block_barrier": "__syncthreads();"}
CALLS = {*_PLAIN, *_WITH_IMMEDIATE, *_BUILT_IN, "begin_products", "warpgroup_product", "load_tile", "store_tile"}


def tensor_maps_of(body: Stmt) -> tuple[TensorMap, ...]:
    """In the order of a kernel's last parameters."""
    given = (arg for each in statements(body) if isinstance(each, Call) for arg in each.args)
    return tuple(dict.fromkeys(arg.value for arg in given if isinstance(arg, Const) and arg.dtype == TENSOR_MAP))


def _target(address: Expr) -> Load:
    (element,) = address.children
    assert isinstance(element, Load)
    return element


def _number(given: Expr) -> int:
    assert isinstance(given, Const)
    return int(given.value)


class WarpgroupCalls:
    """Prints them for one kernel's writer."""

    def __init__(self, writer: GpuWriter) -> None:
        self._writer, self._need = writer, writer.prelude.need

    def map_name(self, described: TensorMap) -> str:
        return self._writer.names.of(described, f"{described.tensor}_map")

    def _shared(self, element: Load) -> str:
        return f"{self._need('shared_offset')}({self._writer.address(element)})"

    def _descriptor(self, node: Op) -> str:
        """The buffer's, plus the element's offset in units of 16 bytes, which is all that a loop changes."""
        element, (leading, stride, mode) = _target(node.args[0]), map(_number, node.args[1:])
        start, offset = (
            self._shared(load(element.buffer, [0])),
            floordiv(element.indices[0], 16 // size_of(element.dtype)),
        )
        return f"{self._need('descriptor')}<{leading}, {stride}, {mode}>({start}, {self._writer.value(offset)})"

    def _value(self, node: Expr) -> str:
        match node:
            case Const(described, dtype) if dtype == TENSOR_MAP:
                return f"&{self.map_name(described)}"
            case Op("address"):
                return self._shared(_target(node))
            case Op("descriptor"):
                return self._descriptor(node)
        return self._writer.value(node)

    def _line(self, helper: str, given: Sequence[Expr], first: Sequence[str] = ()) -> None:
        self._writer.line(f"{helper}({', '.join([*first, *map(self._value, given)])});")

    def _pin(self, call: Call) -> None:
        for sums in (each.buffer for each in call.writes):
            helper = self._need("pin", f"kg_pin_{sums.dtype}", scalar_type(sums.dtype))
            self._writer.line(f"{helper}<{sums.size}>({self._writer.buffer(sums)});")

    def _product(self, call: Call) -> None:
        a, b, adds, *form = call.args
        types = [PTX_TYPES[_target(each.children[0]).dtype] for each in (a, b)]
        columns, *turned = map(_number, form)
        name = f"kg_wgmma_{columns}_{'_'.join(kind + 't' * its for kind, its in zip(types, turned, strict=True))}"
        self._line(
            self._need("wgmma", name, columns, *types, *turned), [a, b, adds], [self._writer.address(call.writes[0])]
        )

    def call(self, call: Call) -> None:
        match call.name, call.args:
            case "warpgroup_product", _:
                self._product(call)
            case "load_tile", (described, _, blocks, barrier, *corner):
                self._need("tensor_map")
                name = f"kg_{'load' if blocks is ZERO else 'multicast'}_tile_{len(corner)}d"
                given = [described, barrier, *corner, *[blocks] * (blocks is not ZERO)]
                self._line(
                    self._need(call.name, name, len(corner), blocks is not ZERO), given, [self._shared(call.writes[0])]
                )
            case "store_tile", (_, _, *corner):
                self._need("tensor_map")
                self._line(self._need(call.name, f"kg_store_tile_{len(corner)}d", len(corner)), call.args)
            case "begin_products", _:
                self._pin(call)
                self._line(self._need(call.name), ())
            case name, (count,) if name in _WITH_IMMEDIATE:
                self._line(f"{self._need(name)}<{_number(count)}>", ())
                self._pin(call)
            case name, _ if name in _BUILT_IN:
                self._writer.line(_BUILT_IN[name])
            case name, given:
                self._line(self._need(name), given)


def encoding(prelude: Prelude, described: TensorMap, variable: str, pointer: str) -> str:
    """The host's call that fills a tensor map in."""
    lists = (f"{{{', '.join(map(str, each))}}}" for each in (described.sizes, described.strides, described.box))
    given = [f"&{variable}", pointer, *map(str, (described.data_type, described.swizzle, len(described.sizes))), *lists]
    return f"{prelude.need('encode')}({', '.join(given)})"
