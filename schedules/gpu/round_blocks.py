"""Rounding a matmul's activations to 8 bits, by a team of threads for each block of them."""

from __future__ import annotations

from opsetc.graph import dims
from opsetc.relay_ops.core.rounded_matmul import rounded_to_steps
from opsetc.relay_ops.kernel import Expr, maths, select
from opsetc.schedules.gpu.reduction import Team
from opsetc.schedules.gpu.site import GpuSite


def round_blocks(site: GpuSite) -> None:
    code, x, block = site.code, site.tensor(site.anchor.inputs[0]), site.op.block
    rows, length = dims.product(x.shape[:-1]), x.shape[-1]
    source, target = (tensor.view([rows, length]) for tensor in (x, site.outputs[0]))
    grid = [rows, dims.ceildiv(length, block)]
    team = Team(code, dims.product(grid), block, along_rows=True)
    for number, is_real in team.each_result():
        row, own = code.indices(number, grid)

        def magnitude(position: Expr) -> Expr:
            column = position + own * block
            return select(column < length, maths.absolute(source[row, column]), 0.0)

        largest = team.fold("max", "float32", magnitude)
        for position in team.positions():
            column = code.let(position + own * block)
            with code.when(is_real & (column < length)):
                target[row, column] = rounded_to_steps(source[row, column], largest)
