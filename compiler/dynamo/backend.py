"""What `torch.compile` calls for each graph that it captures.

AOTAutograd turns the graph into a pure function, and itself writes mutated inputs back and keeps track of gradients.
That function is compiled at its first call, when its weights are at hand. What cannot be compiled runs in PyTorch.
"""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from functorch.compile import default_partition, make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import _disable_current_modes

from opsetc.compilation import variant_options
from opsetc.dynamo.library import Library
from opsetc.dynamo.splitting import split
from opsetc.dynamo.weights import Snapshot, are_equal
from opsetc.errors import Error, ModelError
from opsetc.graph import require

OPTIONS: dict[str, Any] = {"target": "host", "precision": "f32", "threads": None, "records": None}
MOST_REBUILDS = 2  # for changed weights, before they become inputs
# How far the first results may be from PyTorch's, as a fraction of the largest. It is for faults, not for rounding.
TOLERANCES = {torch.float16: 0.05, torch.bfloat16: 0.2, torch.float32: 0.01, torch.float64: 0.01}

_log = logging.getLogger("opsetc")
_building = threading.RLock()  # PyTorch's exporter keeps its state in globals


def compile_graph(module: Any, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None) -> Any:
    """`options` are those of `opsetc.compile` that choose the code: target, precision, threads and records."""
    options = dict(options or {})
    if unknown := options.keys() - OPTIONS.keys():
        raise Error(f"the options of the backend are {', '.join(OPTIONS)}, not {', '.join(sorted(unknown))}")
    variant_options(**OPTIONS | options)  # a wrong option is an error, and no reason to run in PyTorch
    backend = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(CompiledGraph(graph, options)),
        bw_compiler=lambda graph, _: make_boxed_func(graph.forward),
        partition_fn=_partition,
    )
    return backend(module, examples)


def _trains(module: Any) -> bool:
    """Whether it draws random numbers, which must come from PyTorch's generator, or updates running statistics."""
    for node in (
        node for part in module.modules() if isinstance(part, torch.fx.GraphModule) for node in part.graph.nodes
    ):
        if node.target is torch.ops.aten._native_batch_norm_legit_functional.default:
            return True
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            names = [argument.name for argument in node.target._schema.arguments]
            if "dropout_p" not in names or (dict(zip(names, node.args)) | node.kwargs).get("dropout_p", 0) > 0:
                return True
    return False


def _partition(joint: Any, *arguments: Any, **keywords: Any) -> Any:
    """Models are often called with gradients on and no use for them, so the forward pass keeps only its inputs."""
    if _trains(joint):
        return default_partition(joint, *arguments, **keywords)
    with torch._functorch.config.patch(activation_memory_budget=0):
        return min_cut_rematerialization_partition(joint, *arguments, **keywords)


class CompiledGraph:
    """A pure function of tensors and sizes. PyTorch calls one such for all the instances of a module's class."""

    def __init__(self, module: Any, options: Mapping[str, Any]) -> None:
        self._module, self._options = module, options
        self._libraries: dict[tuple[int, ...], tuple[Snapshot, Library]] = {}  # by the identities of their weights
        self._rebuilds, self._is_refused, self._has_warned = 0, False, False
        facts = torch._guards.TracingContext.get().fw_metadata
        examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self._weights = [
            i
            for i in facts.static_input_indices
            if isinstance(examples[i], torch.Tensor)
            and all(isinstance(size, int) for size in examples[i].shape)
            and not facts.input_info[i].mutates_data
        ]
        try:
            require(not _trains(module), "it draws random numbers or is in training mode")
            for x in (x for node in module.graph.nodes if isinstance(x := node.meta.get("val"), torch.Tensor)):
                require(
                    x.device.type == "cpu" and x.layout == torch.strided, "it has sparse tensors, or some off the CPU"
                )
            self._parts = split(module)
        except ModelError as error:
            self._refuse(error)
        else:
            self._is_refused = not self._parts.core.graph.output_node().args[0]  # it only takes views

    def __call__(self, *arguments: Any) -> Any:
        if not self._is_refused and (library := self._library(arguments)):
            try:
                return self._parts.views.forward(*arguments, *library(arguments))
            except (Error, BufferError) as error:
                results = self._module.forward(*arguments)  # which raises its own error if the inputs are at fault
                self._warn(error)
                return results
        return self._module.forward(*arguments)

    def _library(self, arguments: Sequence[Any]) -> Library | None:
        weights = [arguments[i] for i in self._weights]
        found = self._libraries.get(tuple(map(id, weights)))
        if found and found[0].matches(weights):
            return found[1]
        # On its first call, AOTAutograd watches the ops through a dispatch mode, under which nothing can be exported.
        with _building, _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
            self._forget(found[0] if found else None, weights)
            return self._build(arguments)

    def _forget(self, stale: Snapshot | None, weights: Sequence[Any]) -> None:
        """Drop the libraries whose weights have changed or are gone. Weights that keep doing so become inputs."""
        kept = {key: pair for key, pair in self._libraries.items() if pair[0] is not stale and not pair[0].is_orphaned}
        if len(kept) < len(self._libraries):
            self._rebuilds += 1
            if self._rebuilds > MOST_REBUILDS:
                _log.warning("some weights of a graph keep changing, so from now on they are inputs, which is slower")
                steady = map(are_equal, weights, stale.copies) if stale else ()
                self._weights, kept = list(itertools.compress(self._weights, steady)), {}
        self._libraries = kept

    def _build(self, arguments: Sequence[Any]) -> Library | None:
        weights = [arguments[i] for i in self._weights]
        snapshot, want = Snapshot(weights), self._parts.core.forward(*arguments)
        try:
            library = Library(self._parts, arguments, dict(zip(self._weights, snapshot.copies)), self._options)
            require(all(map(_agree, library(arguments), want)), "its first results differ from PyTorch's")
        except (Error, BufferError) as error:
            self._refuse(error)
            return None
        self._libraries[tuple(map(id, weights))] = snapshot, library
        return library

    def _refuse(self, error: Exception) -> None:
        self._is_refused = True
        self._warn(error)

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            _log.warning("a graph runs in PyTorch, not in opsetc: %s", error)
        self._has_warned = True


def _agree(got: Any, want: Any) -> bool:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if want.dtype not in TOLERANCES or want.numel() == 0:
        return bool(torch.equal(got, want))
    bound = TOLERANCES[want.dtype] * float(want.nan_to_num(0, 0, 0).abs().max()) + 1e-5
    return bool(torch.allclose(got, want, rtol=0, atol=bound, equal_nan=True))
