"""Bulk and tensor copies, asynchronous stores, tensor maps, and the fences between proxies."""

from collections.abc import Sequence

from ptxopt.emulator.errors import UnsupportedError
from ptxopt.emulator.operation import Operation, c_integer, handles
from ptxopt.emulator.symbols import items
from ptxopt.operands import parse_operands
from ptxopt.syntax import Address, Opaque, Operand

_CHUNK = 16
_SPACES = ("global", "shared", "shared::cta", "shared::cluster")
_REDUCTIONS = ("add", "min", "max", "inc", "dec", "and", "or", "xor")
_FIELDS = (
    *("global_address", "rank", "box_dim", "global_dim", "global_stride", "element_stride"),
    *("elemtype", "interleave_layout", "swizzle_mode", "fill_mode"),
)
_COMPLETES = "mbarrier::complete_tx::bytes"


def _element(op: Operation) -> str:
    return f"MAP_{op.type.upper()}".replace("_B3", "_U3").replace("_B6", "_U6") if op.types else "MAP_U8"


def _reduction(op: Operation, is_one: bool) -> str:
    op.take("noftz")
    return f"R_{op.require(*_REDUCTIONS).upper()}" if is_one else "R_NONE"


def _tensor_operand(operand: Operand) -> tuple[Address, Sequence[Operand]]:
    """The map and the coordinates of `[map, {x, y}]`."""
    if not isinstance(operand, Opaque) or not operand.text.startswith("["):
        raise UnsupportedError(f"the operand {operand}")
    place, _, corner = operand.text[1:-1].partition(",")
    address, coordinates = parse_operands(f"[{place}], {corner}")
    if not isinstance(address, Address):
        raise UnsupportedError(f"the operand {operand}")
    return address, items(coordinates)


def _generic(op: Operation, address: Operand) -> str:
    return op.address(address) + (op.symbols.window_of(address.base or "") if isinstance(address, Address) else "")


@handles("cp.async.bulk", "cp.reduce.async.bulk")
def _copy(op: Operation) -> str:
    if op.take("commit_group"):
        return "t->bulk_commits++;"
    if op.take("wait_group"):
        return f"emu_bulk_wait(t, {op.integer(0, 'u32')}, {bool(op.take('read')):d});"
    if "prefetch" in op.modifiers:
        op.ignore(op.modifiers)
        return ""
    op.symbols.use_asynchrony()
    is_tensor, to, source = op.take("tensor"), op.require(*_SPACES), op.require(*_SPACES)
    is_store, is_multicast = to == "global", bool(op.take("multicast::cluster"))
    op.require("bulk_group" if is_store else _COMPLETES)
    op.expect(2 + (not is_tensor) + (not is_store) + is_multicast + bool(op.take("L2::cache_hint")))
    shared, other = op.operands[1::-1] if is_store else op.operands[:2]
    reduction, barrier_at = _reduction(op, "reduce" in op.modifiers), 2 if is_tensor else 3
    strength = ("PLAIN", "WEAK") if reduction == "R_NONE" else ("ORDERED", "ACCUMULATING")
    site = op.symbols.site(op.line, "GLOBAL" if "global" in (to, source) else "SHARED", _CHUNK, *strength, is_bulk=True)
    barrier = "0" if is_store else op.address(op.operands[barrier_at])
    targets = op.integer(barrier_at + 1, "u16") if is_multicast else "0"
    fields = f"{site}, {op.address(shared)}, {barrier}, {is_store:d}, {reduction}, {is_multicast:d}, {targets}"
    if not is_tensor:
        return (
            f"emu_bulk_copy(t, &(transfer_t){{{fields}}}, {op.address(other)}, {op.integer(2, 'u32')}, {_element(op)});"
        )
    op.ignore(("tile", "cta_group::1"))
    tensor_map, corner = _tensor_operand(other)
    op.require(f"{len(corner)}d")
    coordinates = ", ".join(op.bits(each, "s32") for each in corner)
    described = f"{op.symbols.site(op.line, 'GENERIC', _CHUNK, 'PLAIN')}, {_generic(op, tensor_map)}, {len(corner)}"
    return f"emu_tensor_copy(t, &(transfer_t){{{fields}}}, {described}, (s32[]){{{coordinates}}});"


@handles("st.async", "red.async")
def _store(op: Operation) -> str:
    op.symbols.use_asynchrony()
    op.expect(3)
    op.require(_COMPLETES)
    op.ignore(("weak", "relaxed", "cluster", "shared::cluster", "v2", "v4"))
    values = [op.bits(each, op.type) for each in op.symbols.components(op.operands[1])]
    site = op.symbols.site(op.line, "SHARED", len(values) * op.width // 8, "PLAIN")
    to, barrier = (op.address(each) for each in op.operands[::2])
    given = f"&(transfer_t){{{site}, {to}, {barrier}, 0, {_reduction(op, op.opcode == 'red')}}}"
    return f"emu_store_async(t, {given}, ({c_integer(op.type)}[]){{{', '.join(values)}}}, {_element(op)});"


@handles("tensormap.replace")
def _replace_field(op: Operation) -> str:
    op.symbols.use_asynchrony()
    op.expect(2, 3)
    op.ignore(("tile", "b1024"))
    space = {"shared::cta": "SHARED", "global": "GLOBAL", None: "GENERIC"}[op.take("shared::cta", "global")]
    axis, site = op.integer(1, "u32") if op.operands[2:] else "0", op.symbols.site(op.line, space, _CHUNK, "PLAIN")
    field = op.require(*_FIELDS).upper()
    return f"emu_map_replace(t, {site}, {op.address(op.operands[0])}, {field}, {axis}, {op.integer(-1)});"


@handles("tensormap.cp_fenceproxy")
def _copy_map(op: Operation) -> str:
    op.symbols.use_asynchrony()
    op.expect(3)
    op.ignore(op.modifiers)
    to, source = (op.symbols.site(op.line, space, _CHUNK, "PLAIN") for space in ("GLOBAL", "SHARED"))
    return f"emu_map_copy(t, {to}, {op.address(op.operands[0])}, {source}, {op.address(op.operands[1])});"


@handles("fence.proxy", "membar.proxy")
def _proxy_fence(op: Operation) -> str:
    proxy = op.require("async", "async::generic", "tensormap::generic", "alias")
    op.ignore(op.modifiers)
    if proxy == "tensormap::generic":
        return f"emu_map_fence(t, {bool(op.operands):d}, {op.address(op.operands[0]) if op.operands else 0});"
    of_global = not any("shared" in word for word in op.modifiers)
    return "" if proxy == "alias" else f"emu_proxy_fence(t, {'global' not in op.modifiers:d}, {of_global:d});"
