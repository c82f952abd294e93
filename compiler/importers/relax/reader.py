"""From an `IRModule` to a `Model`, and from a run of bindings to a graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from opsetc.dtypes import FLOATS, TABLE
from opsetc.errors import ModelError, located
from opsetc.graph import Dim, Graph, Value, constant, dims, parameter, require
from opsetc.graph.model import Model, Shapes, set_shapes
from opsetc.graph.tracing import budgeted
from opsetc.importers.cutting import Cut, Wiring
from opsetc.importers.relax.converters import Sizes, dtype_of, leaves
from opsetc.importers.relax.numbers import as_tensor
from opsetc.importers.relax.scope import Scope, Unbound, bindings_of, declared_sizes
from opsetc.importers.unsupported import refuse_unsupported

Ports = list[tuple[str, Any]]  # names, and the variables that they stand for


@dataclass(frozen=True)
class Converted:
    """A run of bindings as a graph. Tuples are flattened, a shape is a list of i64, and a number is a scalar."""

    graph: Graph
    # What each parameter stands for: the inputs, then any size variable that is used but is the size of no input.
    arguments: tuple[Any, ...]
    sizes: dict[Any, Dim]  # each size variable that the run is given or defines


@budgeted()
def convert_bindings(
    bindings: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any], module: Any = None
) -> Converted:
    """The graph that gives the variables `outputs` from `inputs`. `module` holds the functions that they call."""
    refuse_unsupported(Scope(module).unsupported(bindings))
    variables = list(inputs)
    while True:
        scope, symbols = Scope(module), dict[Any, Dim]()
        parameters = [x for variable in variables for x in _parameters(variable.ty, str(variable.name), symbols, {})]
        try:
            graph = _trace(scope, variables, parameters, bindings, outputs)
        except Unbound as error:
            (missing,) = error.args
            is_size = isinstance(missing.ty, tvm.ir.PrimType) and missing not in set(variables)
            require(is_size, f"the variable {str(missing.name)!r} is used, but is not an input")
            variables.append(missing)
        else:
            sizes = {x: item for x, item in scope.values.items() if isinstance(item, int | dims.Formula)}
            return Converted(graph, tuple(x for variable in variables for x in _fields(variable, variable.ty)), sizes)


def can_convert(binding: Any, module: Any = None) -> bool:
    """Whether `convert_bindings` takes this binding, given nothing but the types of the variables that it reads."""
    try:
        convert_bindings([binding], _reads(binding.value), [binding.var], module)
    except ModelError:
        return False
    return True


@budgeted()
def read_module(module: Any, shapes: Shapes | None = None, cut: Cut | None = None) -> Model:
    """The module's `main`, or its only public function. Weights in its attribute `params` become constants."""
    name, function = _entry(module)
    weights = [constant(x.numpy()) for x in function.attrs.get("params", ())]
    count = len(function.params) - len(weights)
    inputs, stored = [(str(x.name), x) for x in function.params][:count], list(function.params)[count:]
    bindings = bindings_of(function.body)
    results = _results(function.body.body, {x.var: x.value for x in bindings})
    require(len(results) > 0, f"the function {name!r} has no outputs")
    outputs = [(f"output_{i}" if len(results) > 1 else "output", x) for i, x in enumerate(results)]
    if cut:
        inputs, outputs, bindings = _part(cut, inputs, outputs, bindings)
    scope, symbols = Scope(module, callers=(name,)), dict[Any, Dim]()
    refuse_unsupported(scope.unsupported(bindings))
    parameters = [x for label, variable in inputs for x in _parameters(variable.ty, label, symbols, shapes or {})]
    parameters = set_shapes(parameters, shapes) if shapes else parameters
    variables = [*(x for _, x in inputs), *stored]
    try:
        graph = _trace(scope, variables, parameters, bindings, [x for _, x in outputs], weights)
    except Unbound as error:
        raise ModelError(f"nothing defines the variable {str(error.args[0].name)!r}") from None
    tensors = {str(variable.name): item for variable, item in scope.values.items() if isinstance(item, Value)}
    return Model.of(graph, [label for label, _ in outputs], tensors=tensors)


def _results(expr: Any, definitions: Mapping[Any, Any]) -> list[Any]:
    """The fields of nested tuples, each as its own variable where it has one."""
    if not isinstance(expr.ty, tvm.ir.TupleType):
        return [expr]
    while isinstance(expr, tvm.ir.Var) and isinstance(definitions.get(expr), tvm.ir.Var | relax.Tuple):
        expr = definitions[expr]
    if isinstance(expr, relax.Tuple):
        return [x for field in expr.fields for x in _results(field, definitions)]
    return _fields(expr, expr.ty)


def _part(cut: Cut, inputs: Ports, outputs: Ports, bindings: list[Any]) -> tuple[Ports, Ports, list[Any]]:
    tensors = {str(x.var.name): x.var for x in bindings if isinstance(x.var.ty, relax.TensorType)}
    starts = [x for _, x in inputs] + [tensors[name] for name in cut.inputs or () if name in tensors]
    defined = {size for x in starts for size in declared_sizes(x.ty) or () if isinstance(size, tvm.ir.Var)}
    nodes = []
    for binding in bindings:
        sizes = (declared_sizes(binding.ty) or ()) if isinstance(binding, relax.MatchCast) else ()
        new = {size for size in sizes if isinstance(size, tvm.ir.Var)} - defined
        defined |= new
        nodes.append(Wiring(str(binding.var.name), _reads(binding.value), [binding.var, *new]))
    nodes += [Wiring(name, _reads(x), [x]) for name, x in outputs if not isinstance(x, tvm.ir.Var)]
    part = cut.part(inputs, outputs, tensors, nodes)
    given = {x for _, x in part.inputs}
    return (
        part.inputs,
        part.outputs,
        [bindings[i] for i in part.nodes if i < len(bindings) and bindings[i].var not in given],
    )


def _reads(expr: Any) -> list[Any]:
    return list(relax.analysis.free_vars(expr))


def _entry(module: Any) -> tuple[str, Any]:
    functions = {str(name.name_hint): x for name, x in module.functions_items() if isinstance(x, relax.Function)}
    public = ["main"] if "main" in functions else [name for name, x in functions.items() if "global_symbol" in x.attrs]
    require(len(public) == 1, f"the module needs a Relax function named 'main', but has {sorted(functions) or 'none'}")
    return public[0], functions[public[0]]


def _trace(
    scope: Scope,
    variables: Sequence[Any],
    parameters: Sequence[Value],
    bindings: Sequence[Any],
    outputs: Sequence[Any],
    weights: Sequence[Value] = (),
) -> Graph:
    def results(*_: Value) -> list[Value]:
        given = iter([*parameters, *weights])
        scope.bind(variables, [_item(variable.ty, given) for variable in variables])
        scope.run(bindings)
        items = [item for output in outputs for item in leaves(scope.evaluate(output))]
        require(not any(item is None or isinstance(item, str) for item in items), "only tensors can be outputs")
        return [as_tensor(item, "float64" if isinstance(item, float) else "int64") for item in items]

    return Graph.trace(parameters, results)


def _parameters(type: Any, name: str, symbols: dict[Any, Dim], shapes: Shapes) -> list[Value]:
    if isinstance(type, tvm.ir.TupleType):
        return [x for i, field in enumerate(type.fields) for x in _parameters(field, f"{name}_{i}", symbols, shapes)]

    def dim(size: Any) -> Dim:
        if isinstance(size, tirx.IntImm):
            return int(size)
        label = str(size.name) if isinstance(size, tvm.ir.Var) else ""
        same = next((other for other in symbols if tvm_ffi.structural_equal(size, other)), size)
        return symbols.setdefault(same, dims.symbol(label))

    with located(f"input {name!r}"):
        if isinstance(type, tvm.ir.PrimType):
            return [parameter([], dtype_of(type), name)]
        require(isinstance(type, relax.TensorType | relax.ShapeType), f"its type {type} is not supported")
        if isinstance(type, relax.ShapeType):
            require(type.ndim >= 0, "its length is unknown")
            return [parameter([type.ndim], "int64", name)]
        require(type.ndim >= 0 or name in shapes, "its rank is unknown; give its shape in `shapes`")
        require(TABLE[dtype_of(type)][2] >= 8, f"tensors of {dtype_of(type)}, which Relax packs, are not supported")
        sizes, rank = declared_sizes(type), type.ndim if type.ndim >= 0 else len(shapes[name])
        shape = [dims.symbol() for _ in range(rank)] if sizes is None else map(dim, sizes)
        return [parameter(shape, dtype_of(type), name)]


def _item(type: Any, parameters: Iterator[Value]) -> Any:
    """What a variable of `type` holds, from the next parameters."""
    if isinstance(type, tvm.ir.TupleType):
        return tuple(_item(field, parameters) for field in type.fields)
    value = next(parameters)
    if isinstance(type, relax.ShapeType):
        return Sizes(value.ints())
    return value.ints()[0] if isinstance(type, tvm.ir.PrimType) and value.dtype not in FLOATS else value


def _fields(expr: Any, type: Any) -> list[Any]:
    if not isinstance(type, tvm.ir.TupleType):
        return [expr]
    return [x for i, field in enumerate(type.fields) for x in _fields(relax.TupleGetItem(expr, i), field)]
