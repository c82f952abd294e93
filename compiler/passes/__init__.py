"""Passes over the graph. `pipeline.py` has their order."""

import gc
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby, repeat

from opsetc.graph import Graph
from opsetc.passes.half_products import half_types
from opsetc.passes.pipeline import PIPELINE
from opsetc.passes.rewriting import Context, Declined
from opsetc.progress import report
from opsetc.schedules import Backend


def stages(graph: Graph, backend: Backend, declined: list[Declined] | None = None) -> Iterator[tuple[str, Graph]]:
    """The graph after each pass. Each refusal of a rule is added to `declined`."""
    types = half_types(graph) if backend.multiplies_halves else {}
    for done, stage in enumerate(PIPELINE):
        report(f"pass: {stage.name}", done, len(PIPELINE))
        graph = stage.run(graph, Context(backend, stage.name, declined, types))
        yield stage.name, graph


def optimise(graph: Graph, backend: Backend) -> Graph:
    ((_, last),) = deque(stages(graph, backend), maxlen=1)
    return last


def optimise_for_each(graph: Graph, backends: Iterable[Backend]) -> Iterator[Graph]:
    """A graph for each backend, made when it is asked for. Neighbours that the passes cannot tell apart share one."""
    alike = groupby(
        backends, lambda backend: (backend.templates, backend.inner_width, backend.options.cpu.micro_kernels)
    )
    for position, (_, (first, *others)) in enumerate(alike):
        if position:
            gc.collect()  # nodes and their outputs point at each other, so nothing else frees the last graph in time
        yield from repeat(optimise(graph, first), 1 + len(others))
