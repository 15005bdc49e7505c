"""Where all blocks of a cluster would load the same tile, each loads a share of its rows for them all."""

from kernelgen.expr.nodes import Const, Var, const, load
from kernelgen.ir.statements import Attr, Call, For, Program, Stmt
from kernelgen.ir.tensor_maps import TENSOR_MAP
from kernelgen.ir.walk import expressions, map_children, paths_to
from kernelgen.lower.tensor_copies import SWIZZLE_ROWS


def _is_load(statement: Stmt) -> bool:
    return isinstance(statement, Call) and statement.name == "load_tile"


def _shared_out(call: Call, rank: Var) -> Call:
    described, tensor, _, barrier, *corner = call.args
    assert isinstance(described, Const)
    (tile,), box = call.writes, list(described.value.box)
    along = next(at for at, side in enumerate(box) if at and side > 1)
    if box[along] % (SWIZZLE_ROWS * rank.extent) or any(rank in at.variables for at in corner):
        return call
    box[along] //= rank.extent
    corner[along] += rank * box[along]
    share = load(tile.buffer, [*tile.indices[:-2], rank * box[along], 0])
    described = Const(described.value._replace(box=tuple(box)), TENSOR_MAP)
    return Call(call.name, (described, tensor, const(2**rank.extent - 1), barrier, *corner), (share,))


def _multicast(statement: Stmt, rank: Var) -> Stmt:
    if isinstance(statement, Call) and _is_load(statement):
        return _shared_out(statement, rank)
    return map_children(statement, lambda child: _multicast(child, rank))


def _visit(statement: Stmt, axes: dict[str, Var]) -> Stmt:
    if isinstance(statement, For):
        axes = axes | {statement.kind: statement.var}
    if isinstance(statement, Attr) and statement.key == "cluster":
        rank, around = axes[statement.value], (each for path in paths_to(statement, _is_load) for each in path[:-1])
        # Blocks that load a different number of tiles would wait for each other for ever.
        is_in_step = not any(rank in expr.variables for each in around for expr in expressions(each))
        return _multicast(statement, rank) if is_in_step and rank.extent > 1 else statement
    return map_children(statement, lambda child: _visit(child, axes))


def multicast_tiles(program: Program) -> Program:
    return program.with_body(_visit(program.body, {}))
