"""Recognising the kernels that TVM's ONNX front end emits with no op of their own, as for Clip and Pad.

A kernel's name and body only suggest how it was made. It is taken for a TOPI function if making it again that way gives
the same TIR, so a user's own kernel is never mistaken for one.
"""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import s_tir, tirx, topi
from tvm.relax.utils import gen_call_tir_inputs

from opsetc.errors import ModelError
from opsetc.graph import Value, dims, require
from opsetc.importers.relax import numbers
from opsetc.importers.relax.converters import MISFITS, Sizes
from opsetc.importers.relax.elementwise import bounded
from opsetc.importers.relax.images import METHODS, resized
from opsetc.relay_ops.core.movement import flip, pad
from opsetc.relay_ops.opset.matrix.einsum import Einsum
from opsetc.relay_ops.opset.movement.padding import pad_from_inside
from opsetc.relay_ops.opset.movement.repetition import tile

SAMPLE_SIZE = 1000  # stands for each dynamic size while indices are tried out
MOST_GUESSES = 64


class Kernel(NamedTuple):
    making: tuple[Any, ...]  # a TOPI function and its arguments
    arguments: Sequence[Any]  # the expressions whose values `convert` takes
    convert: Callable[..., Value]


class Written(NamedTuple):
    """A call of a kernel that is one block in a nest of loops."""

    arguments: list[Any]  # the tensors, without the sizes that follow them
    shape: Any  # of the result
    variables: list[Any]  # of the block
    value: Any  # that it stores
    loads: list[Any]  # of the arguments
    buffers: list[Any]  # the function's parameters

    def sizes(self, position: int) -> list[int]:
        return [_sample(size) for size in self.buffers[position].shape]


def recognise(call: Any, module: Any) -> Kernel | None:
    """How to convert a `call_tir`, if its kernel is one that we know."""
    name = call.args[0]
    if module is None or not isinstance(name, tvm.ir.GlobalVar) or name not in module:
        return None
    function, guess = module[name], _GUESSES.get(str(name.name_hint).rstrip(string.digits))
    try:
        kernels = itertools.islice(guess(_written(call, function)), MOST_GUESSES) if guess else ()
        return next((kernel for kernel in kernels if _is_made_by(kernel.making, call, function)), None)
    except (ModelError, RuntimeError, *MISFITS):
        return None  # it has only the name in common


def _is_made_by(making: tuple[Any, ...], call: Any, function: Any) -> bool:
    again, arguments, _ = gen_call_tir_inputs(*making)
    given = list(call.args[1].fields)
    # The sizes that follow the tensors come in the order of a set.
    order = [
        [x.same_as(size) for x in arguments].index(True) if numbers.is_number(size) else i
        for i, size in enumerate(given)
    ]
    parameters = [*(again.params[i] for i in order), *list(again.params)[len(arguments) :]]
    bare = tirx.PrimFunc(parameters, again.body), tirx.PrimFunc(function.params, function.body)
    return len(arguments) == len(given) and bool(tvm_ffi.structural_equal(*bare, map_free_vars=True))


def _written(call: Any, function: Any) -> Written:
    statement = function.body.block.body
    while not isinstance(statement, s_tir.SBlockRealize):
        statement = statement.body
    store, loads = statement.block.body, []

    def note(load: Any) -> None:
        if not load.source.same_as(store.buffer):
            loads.append(load)

    tvm_ffi.structural_walk(store.value, (tvm.ir.TensorLoad, note))
    variables = [x.var for x in statement.block.iter_vars]
    buffers = [x for x in function.params if tirx.buffer.is_buffer_var(x)]
    tensors = [x for x in call.args[1].fields if not numbers.is_number(x)]
    return Written(tensors, call.ty.shape, variables, store.value, loads, buffers)


def _sample(expr: Any, variable: Any = None, position: int = 0) -> Any:
    """An index where `variable` is `position`, or a size."""
    if isinstance(expr, tvm.ir.Var):
        return position if variable is not None and expr.same_as(variable) else SAMPLE_SIZE
    return numbers.evaluate(expr, partial(_sample, variable=variable, position=position))


def _bound(is_upper: bool, kernel: Written) -> Iterator[Kernel]:
    x, *others = kernel.arguments
    function = topi.minimum if is_upper else topi.maximum
    if others:
        yield Kernel((function, x, *others), [x, *others], partial(bounded, is_upper=is_upper))
        return
    is_absent = isinstance(kernel.value, tvm.ir.TensorLoad)
    number = (math.inf if is_upper else -math.inf) if is_absent else kernel.value.b.value
    yield Kernel((function, x, number), [x], lambda x: bounded(x, numbers.scalar(number, x.dtype), is_upper))


def _constant_pad(kernel: Written) -> Iterator[Kernel]:
    x = kernel.arguments[0]
    before = [-_sample(index, variable) for index, variable in zip(kernel.loads[0].indices, kernel.variables)]
    after = [new - old - n for old, new, n in zip(kernel.sizes(0), kernel.sizes(-1), before)]
    fill = kernel.value.args[2].value if isinstance(kernel.value, tvm.ir.Call) else 0
    yield Kernel(
        (topi.nn.pad, x, before, after, fill), [x], lambda x: pad(x, before, after, numbers.scalar(fill, x.dtype))
    )


def _pad_from_inside(function: Any, mode: str, kernel: Written) -> Iterator[Kernel]:
    x, sizes = kernel.arguments[0], kernel.sizes(0)
    totals = [new - old for old, new in zip(sizes, kernel.sizes(-1))]
    starts = [
        [n for n in range(total + 1) if (_sample(index, axis, n), _sample(index, axis, n + size - 1)) == (0, size - 1)]
        for index, axis, size, total in zip(kernel.loads[0].indices, kernel.variables, sizes, totals)
    ]
    for before in itertools.product(*starts):
        after = [total - n for total, n in zip(totals, before)]
        convert = partial(pad_from_inside, before=before, after=after, mode=mode)
        yield Kernel((function, x, list(before), after), [x], convert)


def _flip(kernel: Written) -> Iterator[Kernel]:
    x = kernel.arguments[0]
    for axis in range(x.ty.ndim):
        yield Kernel((topi.flip, x, axis), [x], lambda x, axis=axis: flip(x, axis))


def _tile(kernel: Written) -> Iterator[Kernel]:
    x, sizes = kernel.arguments[0], kernel.sizes(-1)
    repeats = [new // max(old, 1) for old, new in zip([1] * (len(sizes) - x.ty.ndim) + kernel.sizes(0), sizes)]
    yield Kernel((topi.tile, x, repeats), [x], partial(tile, repeats=repeats))


def _dynamic_tile(kernel: Written) -> Iterator[Kernel]:
    def convert(x: Value, shape: Sizes) -> Value:
        sizes = [1] * (len(shape) - x.rank) + list(x.shape)
        y = tile(x, list(map(dims.floordiv, shape, sizes)))
        require(dims.all_of(*map(dims.equal, y.shape, shape)), f"copies of {x} do not fill the result")
        return y

    x, sizes = kernel.arguments[0], list(kernel.shape.values)
    yield Kernel((topi.dyn_tile, x, sizes, len(sizes)), [x, kernel.shape], convert)


def _einsum(kernel: Written) -> Iterator[Kernel]:
    letters = dict(zip(kernel.variables, string.ascii_lowercase))
    terms = ["".join(letters[index] for index in load.indices) for load in kernel.loads]
    equation = f"{','.join(terms)}->{string.ascii_lowercase[: len(kernel.shape.values)]}"
    operands = kernel.arguments[: len(terms)]
    yield Kernel((topi.einsum, equation, *operands), operands, Einsum(equation))


def _resize(kernel: Written) -> Iterator[Kernel]:
    def convert(
        method: str, coordinates: str, rounding: str, alpha: float, excludes: int, x: Value, shape: Sizes
    ) -> Value:
        return resized(
            x, shape[2:], METHODS[method], coordinates, rounding, cubic_coeff_a=alpha, exclude_outside=excludes
        )

    filters: list[tuple[Any, ...]] = [("linear", "", -0.75, 0)]
    filters += [("nearest_neighbor", x, -0.75, 0) for x in ("floor", "round_prefer_floor", "round_prefer_ceil", "ceil")]
    filters += [("cubic", "", alpha, excludes) for alpha in (-0.75, -0.5) for excludes in (0, 1)]
    x, sizes = kernel.arguments[0], list(kernel.shape.values)[2:]
    for method, *more in filters:
        for coordinates in ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "tf_half_pixel_for_nn"):
            making = (topi.image.resize1d, x, [0.0, 0.0], sizes, "NCW", method, coordinates, *more)
            yield Kernel(making, [x, kernel.shape], partial(convert, method, coordinates, *more))


_GUESSES: dict[str, Callable[[Written], Iterator[Kernel]]] = {
    "maximum": partial(_bound, False),
    "minimum": partial(_bound, True),
    "pad": _constant_pad,
    "mirror_pad": partial(_pad_from_inside, lambda *given: topi.nn.mirror_pad(*given, "REFLECT"), "reflect"),
    "replicate_pad": partial(_pad_from_inside, topi.nn.replicate_pad, "edge"),
    "circular_pad": partial(_pad_from_inside, topi.nn.circular_pad, "wrap"),
    "flip": _flip,
    "tile": _tile,
    "dyn_tile": _dynamic_tile,
    "einsum": _einsum,
    "resize1d": _resize,
}
