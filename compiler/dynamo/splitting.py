"""Splitting a graph of ATen ops into the part that is compiled, and the views that PyTorch takes of its results.

A library gives new, contiguous arrays. Code after the graph may rely on the strides that eager PyTorch would give, and
on outputs that share memory with each other or with an input. So such views are left to PyTorch, where they are free.
So are assertions, which the exporter would drop.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from opsetc.graph import require

aten = torch.ops.aten
_ASSERTIONS = (aten._assert_async.default, aten._assert_async.msg)  # Dynamo turns an `assert` on a tensor into one


class Split(NamedTuple):
    core: Any  # from the graph's arguments to contiguous tensors
    shapes: Any  # from the graph's arguments to the shapes of those; None for one that is static or depends on data
    views: Any  # from the graph's arguments, then the core's results, to the graph's results


class _Draft:
    """A new graph that takes `nodes`, in which sizes are worked out from the integers among them."""

    def __init__(self, nodes: Sequence[Any]) -> None:
        self.graph = fx.Graph()
        self.made = {node: self.graph.placeholder(node.name) for node in nodes}
        tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self._symbols = {
            x.node.expr: fx.Proxy(self.made[node], tracer)
            for node in nodes
            if isinstance(x := node.meta.get("val"), torch.SymInt) and x.node.expr.is_Symbol
        }

    def knows(self, size: Any) -> bool:
        return isinstance(size, torch.SymInt) and size.node.expr.free_symbols <= self._symbols.keys()

    def size(self, size: Any) -> Any:
        if isinstance(size, int) or size.node.expr.is_Integer:
            return int(size if isinstance(size, int) else size.node.expr)
        return sympy_interp(PythonReferenceAnalysis, self._symbols, size.node.expr).node


def split(module: Any) -> Split:
    arguments, output = module.graph.find_nodes(op="placeholder"), module.graph.output_node()
    shapes, tail, bases = _Draft(arguments), {output}, set()
    pending = [*output.all_input_nodes, *(node for node in module.graph.nodes if node.target in _ASSERTIONS)]
    while pending:
        if (node := pending.pop()).op == "placeholder" or node in tail:
            continue
        if shapes.knows(node.meta.get("val")):  # so no tensor is given only for its size
            tail.add(node)
        elif _is_free(node) or node.target in _ASSERTIONS:
            tail.add(node)
            pending += node.all_input_nodes
        else:
            require(isinstance(node.meta.get("val"), torch.Tensor), "it gives a number that depends on data")
            bases.add(node)
    orders = {node: _memory_order(node.meta["val"]) for node in module.graph.nodes if node in bases}

    def shape(node: Any) -> list[Any] | None:
        sizes = [node.meta["val"].shape[axis] for axis in orders[node]]
        dynamic = [size for size in sizes if not isinstance(size, int)]
        return list(map(shapes.size, sizes)) if dynamic and all(map(shapes.knows, dynamic)) else None

    shapes.graph.output(list(map(shape, orders)))
    graphs = _core(module.graph, orders), shapes.graph, _views(module.graph, orders, tail)
    return Split(*(fx.GraphModule(module, graph) for graph in graphs))


def _core(graph: Any, orders: Mapping[Any, list[int]]) -> Any:
    core, made = fx.Graph(), dict[Any, Any]()
    core.graph_copy(graph, made)
    core.output([core.call_function(aten.permute.default, (made[x], order)) for x, order in orders.items()])
    core.eliminate_dead_code()
    for node in core.nodes:
        _free_from_strides(node)
    return core


def _views(graph: Any, orders: Mapping[Any, list[int]], tail: set[Any]) -> Any:
    views = _Draft([*graph.find_nodes(op="placeholder"), *orders])
    for node, order in orders.items():
        if order != sorted(order):
            inverse = [order.index(axis) for axis in range(len(order))]
            views.made[node] = views.graph.call_method("permute", (views.made[node], inverse))
    for node in (node for node in graph.nodes if node in tail):
        if views.knows(size := node.meta.get("val")):
            views.made[node] = views.size(size)
        else:
            views.made[node] = views.graph.node_copy(node, views.made.__getitem__)
    return views.graph


def _is_free(node: Any) -> bool:
    """Whether it is a view, or arithmetic on sizes."""
    if node.target is operator.getitem:
        return _is_free(node.args[0])
    if isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
        return node.target is not aten._local_scalar_dense.default
    return node.target is aten._unsafe_view.default or bool(getattr(node.target, "is_view", False))


def _memory_order(example: Any) -> list[int]:
    """The axes from the outermost in memory to the innermost. Those of size 1 stay where they are."""
    sizes, strides = ([n if isinstance(n, int) else n.node.hint for n in x] for x in (example.shape, example.stride()))
    if None in sizes + strides:  # a size that depends on data
        return list(range(example.ndim))
    longer = iter(sorted((i for i, n in enumerate(sizes) if n != 1), key=lambda i: -strides[i]))
    return [i if n == 1 else next(longer) for i, n in enumerate(sizes)]


def _free_from_strides(node: Any) -> None:
    """The core gets contiguous inputs, whatever the strides were when its views were traced."""
    if node.target in (aten.view.default, aten._unsafe_view.default):
        node.target = aten.reshape.default
    elif node.target is aten.as_strided.default:  # global pooling marks its result as channels-last with it
        before, after = node.args[0].meta["val"], node.meta["val"]
        strides = [
            statically_known_true(n == 1) or statically_known_true(a == b)
            for n, a, b in zip(after.shape, before.stride(), after.stride())
        ]
        is_same = statically_known_true(
            sym_eq((*before.shape, before.storage_offset()), (*after.shape, after.storage_offset()))
        )
        require(is_same and all(strides), "as_strided depends on how a tensor lies in memory")
        node.target, node.args, node.kwargs = aten.clone.default, node.args[:1], {}
    else:
        reads_layout = node.target in (
            aten.as_strided_scatter.default,
            aten.sym_stride.int,
            aten.sym_storage_offset.default,
        )
        require(not reads_layout, f"{node.target} depends on how a tensor lies in memory")
