"""A model: a graph with named inputs and outputs."""

from __future__ import annotations

import difflib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from opsetc.dtypes import numpy_type
from opsetc.errors import ModelError, located
from opsetc.files import StrPath
from opsetc.graph import dims
from opsetc.graph.labels import labels_of
from opsetc.graph.nodes import Assert, Node, Value, ancestors, parameter
from opsetc.graph.subgraph import Graph
from opsetc.runtime.signature import TensorInfo, by_name

if TYPE_CHECKING:
    from opsetc.opsets.assembly import Network

Shapes: TypeAlias = Mapping[str, Sequence[int | str | None]]


class Model:
    """`Model(results, parameters, name)` or `Model(results, sinks, parameters, name)`, from the opsets' nodes."""

    graph: Graph
    name: str
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    tensors: Mapping[str, Value]  # what can be asked for as an output, by the names that the file gives
    path: Path | None  # the file that it was read from, for error messages
    data_files: frozenset[Path]  # those beside it that its weights were read from

    def __init__(self, results: Any, *arguments: Any, **keywords: Any) -> None:
        from opsetc.opsets.assembly import assemble

        self.__dict__.update(assemble(results, *arguments, **keywords).__dict__)

    @classmethod
    def of(
        cls,
        graph: Graph,
        output_names: Sequence[str],
        name: str = "",
        path: Path | None = None,
        tensors: Mapping[str, Value] | None = None,
        data_files: Iterable[Path] = (),
    ) -> Model:
        """A model of `graph`, whose parameters carry the names of the inputs. `tensors` names its inner values."""
        model = cls.__new__(cls)
        model.graph, model.name, model.path, model.data_files = graph, name, path, frozenset(data_files)
        model.input_names, model.output_names = tuple(x.name for x in graph.parameters), tuple(output_names)
        assert len(model.output_names) == len(graph.results)
        ends = zip(model.input_names + model.output_names, graph.parameters + graph.results)
        model.tensors = {**(tensors or {}), **dict(ends)}
        graph.check_closed()
        if repeated := [name for name, count in Counter(model.input_names).items() if count > 1]:
            raise ModelError(f"two inputs are named {repeated[0]!r}")
        return model

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._ports(self.input_names, self.graph.parameters)

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._ports(self.output_names, self.graph.results)

    def _ports(self, names: Sequence[str], values: Sequence[Value]) -> tuple[TensorInfo, ...]:
        """A port also answers to the other names of its tensor, such as its own beside a TFLite signature's."""
        taken, aliases = {*self.input_names, *self.output_names}, defaultdict(list)
        for name, value in self.tensors.items():
            if name not in taken:
                aliases[value].append(name)
        return tuple(tensor_info(name, value, aliases.pop(value, ())) for name, value in zip(names, values))

    @cached_property
    def network(self) -> Network:
        """The model as the opsets' nodes."""
        from opsetc.opsets.assembly import Network

        return Network.of(self)

    def __getattr__(self, name: str) -> Any:
        """What OpenVINO's `Model` has for looking at nodes: `get_ordered_ops`, `output` and the like."""
        if name.startswith("get_") or name in ("input", "output", "parameters", "results", "sinks", "is_dynamic"):
            return getattr(self.network, name)
        raise AttributeError(f"'Model' object has no attribute {name!r}")

    def get_friendly_name(self) -> str:
        return self.name

    def set_friendly_name(self, name: str) -> None:
        self.name = name

    get_name, friendly_name = get_friendly_name, property(get_friendly_name, set_friendly_name)

    def reshape(self, shapes: Any) -> None:
        """Set the shapes of inputs in place: one shape for the only input, or a dict by name, position or node."""
        self.network.set_shapes(shapes)
        self.validate_nodes_and_infer_types()

    def validate_nodes_and_infer_types(self) -> None:
        """Take in the changes made to the model's nodes since it was made."""
        for node in self.network.get_ordered_ops():
            node.validate_and_infer_types()
        self.__dict__.update(self.network.to_model(self.name).__dict__, path=self.path, data_files=self.data_files)

    def with_shapes(self, shapes: Shapes | None) -> Model:
        """This model with the shapes of some inputs set, and every type inferred again."""
        if not shapes:
            return self
        with located(self.path):
            return self.with_parameters(set_shapes(self.graph.parameters, by_name(self.inputs, shapes)))

    def with_parameters(
        self,
        parameters: Sequence[Value],
        prepare: Callable[..., Iterable[Value]] = lambda *given: given,
        finish: Callable[..., Iterable[Value]] = lambda *results: results,
    ) -> Model:
        """This model with new inputs, from which `prepare` makes what its nodes read. `finish` makes its outputs."""
        new = {value: value for value in self.tensors.values() if value.foldable}

        def copied(node: Node, *inputs: Value) -> tuple[Value, ...]:
            outputs = node.op.apply(*inputs)
            new.update(zip(node.outputs, outputs))
            return outputs

        graph = Graph.trace(parameters, lambda *given: finish(*self.graph.inline(*prepare(*given), visit=copied)))
        new.update(zip((*self.graph.results, *self.graph.parameters), (*graph.results, *parameters)))
        tensors = {name: new[value] for name, value in self.tensors.items() if value in new}
        return Model.of(graph, self.output_names, self.name, self.path, tensors, self.data_files)

    def with_outputs(self, names: Iterable[str] | None) -> Model:
        """This model with the tensors of those names as its outputs. It keeps all its inputs and its state."""
        if names is None:
            return self
        names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
        with located(self.path):
            if not names:
                raise ModelError("the list of outputs is empty")
            results = tuple(map(self.tensor, names))
        stores = [sink for sink in self.graph.sinks if not isinstance(sink.op, Assert)]
        needed = ancestors([*results, *stores])

        def matters(sink: Value) -> bool:
            """A check that a later node brought guards nothing that is left, and would keep that node's inputs."""
            if not (sink.node and isinstance(sink.op, Assert)):
                return True
            return bool(needed) and (sink.node.serial < needed[-1].serial or sink.node.name == needed[-1].name)

        graph = Graph(self.graph.parameters, results, tuple(filter(matters, self.graph.sinks)))
        return Model.of(graph, names, self.name, self.path, self.tensors, self.data_files)

    def tensor(self, name: str) -> Value:
        if name not in self.tensors:
            raise unknown_tensor(name, {x: value.node.name if value.node else "" for x, value in self.tensors.items()})
        return self.tensors[name]

    def save(self, path: StrPath) -> None:
        """Write the model as OpenVINO IR: `path`, and a `.bin` beside it."""
        from opsetc.importers.ir import write

        write(self, Path(path))

    def __repr__(self) -> str:
        return f"Model({', '.join(map(str, self.inputs))} -> {', '.join(map(str, self.outputs))})"


def unknown_tensor(name: str, makers: Mapping[str, str]) -> ModelError:
    """`makers` has the names of the tensors that there are, each with that of its node."""
    made = [x for x, maker in makers.items() if maker and maker == name]
    holding = [x for x in makers if str(name).lower() in x.lower()]
    near = list(dict.fromkeys([*made, *difflib.get_close_matches(str(name), makers), *holding]))[:5]
    hint = f"did you mean {' or '.join(map(repr, near))}?" if near else "those in subgraphs cannot be inputs or outputs"
    return ModelError(f"the main graph has no tensor named {name!r}; {hint}")


def tensor_info(name: str, value: Value, aliases: Iterable[str] = ()) -> TensorInfo:
    def label(dim: dims.Dim) -> int | str | None:
        return dim if isinstance(dim, int) else atom.name or None if (atom := dims.as_atom(dim)) else None

    return TensorInfo(name, tuple(map(label, value.shape)), numpy_type(value.dtype), tuple(aliases), labels_of(value))


def set_shapes(parameters: Sequence[Value], shapes: Shapes) -> list[Value]:
    """New parameters with `shapes`. A number fixes a size, in every input that shares it; a name or None opens it.

    A batch that is fixed at 1 stays so. `read` changes it afterwards, which takes more than inferring types again. It
    also settles a dynamic leading size that is given the batch's number, which stays dynamic here.
    """
    declared = {value.name: value for value in parameters}
    names: dict[str, dims.Dim] = {}
    settled: dict[dims.Dim, dims.Dim] = {}
    fixed: dict[int, int] = {}  # by origin, which is all that connects the sizes of an input that only a branch reads
    for name, shape in shapes.items():
        if name not in declared:
            raise ModelError(f"a shape was given for {name!r}, but the inputs are {', '.join(map(repr, declared))}")
        if len(shape) != declared[name].rank:
            raise ModelError(f"input {name!r} is {declared[name]}, so the shape {tuple(shape)} has the wrong rank")

    def given(name: str, old: dims.Dim, size: int | str | None) -> dims.Dim:
        new: dims.Dim
        if isinstance(size, str):
            new = names.setdefault(size, dims.symbol(size))
        elif size is None or size == -1:
            new = reopened(old) if not dims.is_static(old) else dims.symbol()
            return dims.symbol(str(old).strip("?")) if new == 1 else new  # which would pass for a batch of the file's
        else:
            low, high = dims.bounds(old)
            if not (hasattr(size, "__index__") and low <= size <= high):
                raise ModelError(
                    f"input {name!r} is {declared[name]}, which the shape {tuple(shapes[name])} does not fit"
                )
            new = int(size)
            if atom := dims.as_atom(old):
                fixed.setdefault(atom.origin, new)
        if not dims.is_static(old):
            settled.setdefault(old, new)
        return new

    def reopened(old: dims.Dim) -> dims.Dim:
        atom = dims.as_atom(old)
        if not atom:
            return old
        return settled.setdefault(old, fixed.get(atom.origin, dims.copy_of(atom)))

    batches = [shape[0] for name, shape in shapes.items() if declared[name].shape[:1] == (1,) and shape[0] != 1]
    new_shapes = {
        name: [
            given(name, *pair) for pair in zip(declared[name].shape, _for_one_sample(declared[name], shape, batches))
        ]
        for name, shape in shapes.items()
    }
    return [parameter(new_shapes.get(x.name) or map(reopened, x.shape), x.dtype, x.name) for x in parameters]


def _for_one_sample(x: Value, shape: Sequence[Any], batches: Sequence[Any]) -> Sequence[Any]:
    """`shape` with 1 for the first axis that is a batch, if any. `batches` are the sizes given to a leading 1."""
    for axis, (old, size) in enumerate(zip(x.shape, shape)):
        is_open = size is None or size == -1
        is_valid = is_open or isinstance(size, str) or (hasattr(size, "__index__") and size >= 0)
        is_batch = old == 1 if dims.is_static(old) else not is_open and (axis == 0 or isinstance(size, str))
        if is_valid and is_batch and size in batches:
            return [*shape[:axis], 1 if old == 1 or isinstance(size, str) else None, *shape[axis + 1 :]]
    return shape
