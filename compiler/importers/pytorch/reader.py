"""From a module and an example, an `ExportedProgram`, or a file of either, to a `Model`."""

from __future__ import annotations

import inspect
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from opsetc.errors import ModelError
from opsetc.graph import require
from opsetc.graph.model import Model, Shapes
from opsetc.importers.cutting import Cut
from opsetc.importers.pytorch.names import distinct, named_leaves
from opsetc.importers.pytorch.tensors import as_tensor
from opsetc.importers.pytorch.translation import Translation, torch_errors
from opsetc.relay_ops.core.control_flow import attempt


def read_file(path: Path, shapes: Shapes | None = None, cut: Cut | None = None, example: Any = None) -> Model:
    """A .pt2 from `torch.export.save`, or a whole module from `torch.save`. Loading either can run code from it."""
    if path.suffix.lower() == ".pt2":
        require(zipfile.is_zipfile(path), "the file is not from torch.export.save, or it is truncated")
        with path.open("rb") as file, torch_errors("load the file"):
            source = torch.export.load(file)
        _mend_derived_sizes(source)
    else:
        require(example is not None, "a saved module needs an example of its arguments, in `example` or --example")
        with torch_errors("load the file"):
            source = torch.load(path, map_location="cpu", weights_only=False)
        kind = type(source).__name__
        require(isinstance(source, torch.nn.Module), f"the file holds a {kind}, not a whole module with its code")
    return read_object(source, shapes, cut, example)


def _mend_derived_sizes(program: Any) -> None:
    """`torch.export.load` lists a size such as 2 * n among the symbols, which its own decompositions then trip over."""
    if mode := torch._guards.detect_fake_mode([node.meta.get("val") for node in program.graph.nodes]):
        ranges = mode.shape_env.var_to_range
        for size in [x for x in ranges if not x.is_Symbol]:
            del ranges[size]


def read_object(source: Any, shapes: Shapes | None = None, cut: Cut | None = None, example: Any = None) -> Model:
    if isinstance(source, torch.export.ExportedProgram):
        return Translation(source).read(*_names_in(source), shapes, cut)
    require(example is not None, "a torch.nn.Module needs an example of its arguments, as in example=(x,)")
    module = getattr(source, "_orig_mod", source)  # behind `torch.compile`'s wrapper
    call = Call(module, example)
    flat, dynamic = Flattened(module, call), tuple(_dynamic_axes(*pair, shapes or {}) for pair in call.inputs.items())
    with _evaluating(flat), torch.no_grad():
        translation = _translated(flat, list(call.inputs.values()), (dynamic,) if any(dynamic) else None)
    require(len(call.output_names) > 0, "the module returns no tensors")
    model = translation.read(list(call.inputs), call.output_names, shapes, cut)
    model.name = type(module).__name__
    return model


def _translated(module: Any, examples: list[Any], dynamic_shapes: Any) -> Translation:
    """PyTorch's choices of memory layout tell a size of 1 from the others, so that a trace holds on one side only.

    A second trace, on the other side, shows whether the module itself tells them apart.
    """
    first = Translation(module, examples, dynamic_shapes)
    if not (places := first.guards.telling_one_from_two()):
        return first
    are_ones = any(examples[position].shape[axis] == 1 for position, axis in places)
    if are_ones:
        places = {(position, axis) for position, axis in places if examples[position].shape[axis] == 1}
    others = list(examples)
    for position, axis in places:
        x = others[position]
        others[position] = torch.cat([x, x], axis) if are_ones else x.narrow(axis, 0, 1).clone()
    second = attempt(lambda: Translation(module, others, dynamic_shapes))
    if isinstance(second, ModelError) or second.computation != first.computation:
        return first
    wide = second if are_ones else first
    wide.guards.may_be_one = places
    return wide


class Call:
    """A module's call as a function from tensors to tensors. Its other arguments stay as the example has them."""

    def __init__(self, module: Any, example: Any) -> None:
        given = dict(example) if isinstance(example, Mapping) else example
        given = tuple(given) if isinstance(given, list | tuple) else given if isinstance(given, dict) else (given,)
        # Copies, since the exporter would take one tensor that is given twice for one input.
        given = pytree.tree_map_only((torch.Tensor, np.ndarray), _copied, given)
        self._example = ((), given) if isinstance(given, dict) else (given, {})
        signature = inspect.signature(module.forward)
        try:
            bound = signature.bind(*self._example[0], **self._example[1]).arguments
        except TypeError as error:
            raise ModelError(f"the example does not fit {type(module).__name__}.forward: {error}") from None
        named: dict[str, Any] = {}
        for name, item in bound.items():
            named |= item if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: item}
        tensors = _tensors_in(named)
        self.inputs = dict(zip(distinct(name for name, _ in tensors), (x for _, x in tensors)))
        self.output_names: list[str] = []  # once it has been called

    def __call__(self, module: Any, tensors: Sequence[Any]) -> tuple[Any, ...]:
        new = dict(zip(map(id, self.inputs.values()), tensors))
        arguments, keywords = pytree.tree_map_only(torch.Tensor, lambda x: new[id(x)], self._example)
        results = _tensors_in(module(*arguments, **keywords))
        self.output_names = [name for name, _ in results]
        return tuple(x for _, x in results)


class Flattened(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, module: Any, call: Call) -> None:
        super().__init__()
        self.module, self.call = module, call

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return self.call(self.module, tensors)


def _tensors_in(item: Any) -> list[tuple[str, Any]]:
    return [(name, x) for name, x in named_leaves("", item) if isinstance(x, torch.Tensor)]


def _copied(x: Any) -> Any:
    return (
        as_tensor(np.array(x)) if isinstance(x, np.ndarray) else x.detach().clone(memory_format=torch.contiguous_format)
    )


def _dynamic_axes(name: str, example: Any, shapes: Shapes) -> dict[int, Any] | None:
    """Those that `shapes` leaves open, or gives another size than the example has."""
    if name not in shapes:
        return None
    problem = (
        f"the example of {name!r} has the shape {tuple(example.shape)}, so {tuple(shapes[name])} has the wrong rank"
    )
    require(len(shapes[name]) == example.ndim, problem)
    return {i: torch.export.Dim.DYNAMIC for i, size in enumerate(shapes[name]) if size != example.shape[i]} or None


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _names_in(program: Any) -> tuple[list[str], list[str]]:
    """Of an exported program's inputs and outputs. Its graph has only names that are made fit for Python."""
    call, signature = program.module_call_graph[0].signature, program.graph_signature

    def placed(spec: Any, ports: list[Any], kind: Any) -> Any:
        """The containers, with 1 for each tensor or dynamic integer, and 0 for each constant."""
        return pytree.tree_unflatten(
            [int(not isinstance(x.arg, ConstantArgument)) for x in ports if x.kind == kind], spec
        )

    arguments, keywords = placed(call.in_spec, signature.input_specs, InputKind.USER_INPUT)
    names = call.forward_arg_names or [f"input_{i}" for i in range(len(arguments))]
    inputs = named_leaves("", dict(zip(names, arguments)) | keywords)
    outputs = named_leaves("", placed(call.out_spec, signature.output_specs, OutputKind.USER_OUTPUT))
    return distinct(name for name, x in inputs if x), [name for name, x in outputs if x]
