"""Replacing a run of Relax bindings by calls of our kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from opsetc.graph import Value
from opsetc.importers.relax import Converted
from opsetc.importers.relax.scope import declared_sizes
from opsetc.passes import optimise
from opsetc.relax.legalization import Legalization, Toolchain


def variables_in(*parts: Any) -> list[Any]:
    """Those of tensors and of sizes, in expressions or in types."""
    found: dict[Any, None] = {}
    tvm_ffi.structural_walk(list(parts), (tvm.ir.Var, lambda variable: found.setdefault(variable)))
    return list(found)


def inputs_of(bindings: Sequence[Any]) -> list[Any]:
    """The variables that they read and do not bind, but for sizes, which the importer finds."""
    bound = {binding.var for binding in bindings}
    used = dict.fromkeys(x for binding in bindings for x in relax.analysis.free_vars(binding.value))
    return [x for x in used if x not in bound and not isinstance(x.ty, tvm.ir.PrimType)]


def write_run(
    builder: Any, toolchain: Toolchain, run: Converted, types: Sequence[Any], is_pure: bool, may_share: bool = True
) -> list[Any]:
    """Emit the run, and return an expression for each of its outputs, which have those `types`.

    If they `may_share` memory, an output can be a constant, an input or another output.
    """
    legalization = Legalization(builder, toolchain, is_pure)
    for parameter, argument in zip(run.graph.parameters, run.arguments, strict=True):
        _give(legalization, parameter, builder.normalize(argument))
    graph = optimise(run.graph, toolchain.kernel_cache.backend)
    legalization.write_steps(graph)
    results = iter(graph.results)
    return [_taken(legalization, results, type, may_share) for type in types]


def _give(legalization: Legalization, parameter: Value, argument: Any) -> None:
    type, builder = argument.ty, legalization.builder
    if isinstance(type, tvm.ir.PrimType):
        legalization.sizes.setdefault(parameter.ints()[0], argument.astype("int64"))
    elif isinstance(type, relax.ShapeType):
        if (sizes := declared_sizes(type)) is None:
            sizes = [tirx.Var("size", "int64") for _ in range(type.ndim)]
            builder.match_cast(argument, relax.ShapeType(sizes))
        legalization.sizes.update(zip(parameter.ints(), sizes))
    else:
        declared = zip(parameter.shape, declared_sizes(type) or ())
        legalization.sizes.update((dim, size) for dim, size in declared if not isinstance(dim, int))
        legalization.bind(parameter, argument if isinstance(argument, tvm.ir.Var) else builder.emit(argument))


def _taken(legalization: Legalization, results: Iterator[Value], type: Any, may_share: bool) -> Any:
    if isinstance(type, tvm.ir.TupleType):
        return relax.Tuple([_taken(legalization, results, field, may_share) for field in type.fields])
    value = next(results)
    if isinstance(type, relax.TensorType):
        return legalization.tensor(value) if may_share else legalization.unshared_tensor(value)
    shape = legalization.as_shape(value)
    if shape is None:
        tensor, length = legalization.tensor(value), relax.ShapeType(ndim=int(value.size))
        return legalization.builder.emit(relax.call_pure_packed("vm.builtin.tensor_to_shape", tensor, ty_args=length))
    return shape
