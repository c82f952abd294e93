"""Groups of element-wise nodes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from opsetc.dtypes import FLOATS, OPAQUE
from opsetc.graph import Node, Shape, Value, dims
from opsetc.relay_ops.core.arithmetic import Divide, FloorMod, Mod
from opsetc.relay_ops.core.conversion import Encode
from opsetc.relay_ops.core.elementwise import Elementwise
from opsetc.relay_ops.kernel import Tensor
from opsetc.schedules.site import Site


def takes_vectors(node: Node) -> bool:
    """Whether a node is element-wise and can be given whole vectors. Divisions of integers branch."""
    dtype = node.outputs[0].dtype
    branches = isinstance(node.op, Divide | Mod | FloorMod) and dtype not in FLOATS
    is_native = dtype not in OPAQUE or node.op == Encode("bfloat16")
    return isinstance(node.op, Elementwise) and is_native and not branches


def is_elementwise(site: Site) -> bool:
    return all(isinstance(node.op, Elementwise) for node in site.group.nodes)


def merged_operands(site: Site) -> tuple[Shape, dict[Value, Tensor]]:
    """For an element-wise group: its output's shape with the fewest axes, and views to match of all but scalars."""
    leaves = [x for node in site.group.nodes for x in node.inputs if not site.is_fused(x) and x.size != 1]
    shape, *leaf_shapes = _merged_axes(site.outputs[0].shape, [x.shape for x in leaves])
    return shape, {x: site.tensor(x).view(merged) for x, merged in zip(leaves, leaf_shapes)}


def _merged_axes(whole: Shape, shapes: Sequence[Shape]) -> list[Shape]:
    """`whole` and `shapes`, with neighbouring axes that all operands broadcast alike made one."""
    padded = [(1,) * (len(whole) - len(shape)) + shape for shape in (whole, *shapes)]

    def pattern(axis: int) -> object:
        is_plain = all(shape[axis] in (1, whole[axis]) for shape in padded)
        return [shape[axis] == 1 for shape in padded] if is_plain else axis

    runs = [list(run) for _, run in itertools.groupby((i for i, size in enumerate(whole) if size != 1), pattern)]
    return [tuple(dims.product(shape[axis] for axis in run) for run in runs) for shape in padded]
