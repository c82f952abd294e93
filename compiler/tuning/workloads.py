"""The distinct tunable kernels of a model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from opsetc.graph import Graph, Value
from opsetc.lowering.fusion import fuse
from opsetc.lowering.kernel_cache import KernelCache
from opsetc.schedules import Backend, Group, Options, backend_for
from opsetc.schedules.layer import channel_axis_of
from opsetc.schedules.site import Setting
from opsetc.schedules.weight_formats import format_of


@dataclass
class Workload:
    key: str
    flops: int
    candidates: list[Setting]  # the untuned one first
    estimates: list[float]
    nodes: list[str]  # the model's layers that have this workload
    weight_bytes: int = 0  # of all those layers, before packing
    weight_bits: int | None = None  # if float weights are packed


def find_workloads(graph: Graph, options: Options) -> tuple[list[Workload], dict[str, Value]]:
    """In the order of the run, and for each a value of the main graph that goes wrong if its first layer does."""
    witnesses = {}
    found: dict[str, Workload] = {}
    kernel_cache = KernelCache(backend_for(options))
    for group, witness in _groups(graph, kernel_cache.backend):
        summary = kernel_cache.look_up(group)[0].summary
        if summary.choice:
            if (key := summary.choice.workload) not in found:
                settings, estimates = zip(*summary.choice.candidates())
                found[key] = Workload(key, summary.flops or 0, list(settings), list(estimates), [], 0, _bits(group))
                witnesses[key] = witness
            found[key].nodes.append(group.anchor.name)
            constants = {x for node in group.nodes for x in node.inputs if x.foldable and x.is_static}
            found[key].weight_bytes += sum(int(x.nbytes) for x in constants)
    return list(found.values()), witnesses


def _bits(group: Group) -> int | None:
    format = None if group.stages else format_of(group.anchor.inputs[1], channel_axis_of(group.anchor))
    return format.bits if format else None


def _groups(graph: Graph, backend: Backend) -> Iterator[tuple[Group, Value]]:
    groups = fuse(graph, backend)
    for node in graph.nodes:
        if node in groups:
            yield groups[node], node.outputs[0]
        for body in vars(node.op).values():
            if isinstance(body, Graph) and node.outputs:
                yield from ((group, node.outputs[-1]) for group, _ in _groups(body, backend))
