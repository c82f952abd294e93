"""What PyTorch assumed about dynamic sizes while it traced, as checks.

Python code that branches on a size leaves only one branch in the trace, and a guard. The ONNX exporter drops guards,
so without these checks other sizes would silently get that branch.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import sympy
import torch

from opsetc.errors import ModelError
from opsetc.graph import Dim, Graph, Node, Value, dims, require
from opsetc.graph.model import Model
from opsetc.graph.subgraph import keep_checks

LARGEST_DENOMINATOR = 10**6  # of a float, such as the scale of an interpolation


class Ratio(NamedTuple):
    up: Dim
    down: Dim = 1  # positive


def _floor(x: Ratio) -> Dim:
    return dims.floordiv(x.up, x.down)


def _quotient(a: Ratio, b: Ratio) -> Ratio:
    return Ratio(a.up * b.down * dims.select(b.up < 0, -1, 1), a.down * abs(b.up))


def _compared(compare: Callable[[Dim, Dim], Dim]) -> Callable[[Ratio, Ratio], Ratio]:
    return lambda a, b: Ratio(compare(a.up * b.down, b.up * a.down))


def _folded(combine: Callable[[Dim, Dim], Dim]) -> Callable[..., Ratio]:
    def fold(result: Ratio, *others: Ratio) -> Ratio:
        for x in others:
            result = Ratio(combine(result.up * x.down, x.up * result.down), result.down * x.down)
        return result

    return fold


def _remainder(a: Ratio, b: Ratio) -> Ratio:
    return Ratio(a.up * b.down - _floor(_quotient(a, b)) * b.up * a.down, a.down * b.down)


def _power(base: Ratio, exponent: Ratio) -> Ratio:
    require(exponent.down == 1, "a root of a size is not supported")
    power = Ratio(*(dims.product([n] * abs(int(exponent.up))) for n in base))
    return power if int(exponent.up) >= 0 else _quotient(Ratio(1), power)


# By the names of SymPy's classes and of those that PyTorch adds.
_FUNCTIONS: dict[str, Callable[..., Ratio]] = {
    "Add": _folded(operator.add),
    "Mul": lambda *xs: Ratio(dims.product(x.up for x in xs), dims.product(x.down for x in xs)),
    "Abs": lambda x: Ratio(abs(x.up), x.down),
    "Not": lambda x: Ratio(1 - x.up),
    "Equality": _compared(dims.equal),
    "Unequality": _compared(lambda a, b: 1 - dims.equal(a, b)),
    "StrictLessThan": _compared(operator.lt),
    "LessThan": _compared(operator.le),
    "StrictGreaterThan": _compared(operator.gt),
    "GreaterThan": _compared(operator.ge),
    "TruncToInt": lambda x: Ratio(dims.floordiv(abs(x.up), x.down) * dims.select(x.up < 0, -1, 1)),
    **dict.fromkeys(("Min", "And"), _folded(dims.minimum)),
    **dict.fromkeys(("Max", "Or"), _folded(dims.maximum)),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), _power),
    **dict.fromkeys(("Mod", "PythonMod"), _remainder),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), _quotient),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: Ratio(_floor(_quotient(a, b)))),
    **dict.fromkeys(("floor", "FloorToInt"), lambda x: Ratio(_floor(x))),
    **dict.fromkeys(("ceiling", "CeilToInt"), lambda x: Ratio(-dims.floordiv(-x.up, x.down))),
    **dict.fromkeys(("ToFloat", "Identity"), lambda x: x),
}


def _evaluate(expr: Any, symbols: Mapping[Any, Dim]) -> Ratio:
    if expr.is_Symbol:
        return Ratio(symbols[expr])
    if expr in (sympy.true, sympy.false):
        return Ratio(int(bool(expr)))
    if expr.is_Number:
        number = Fraction(expr.p, expr.q) if expr.is_Rational else Fraction(float(expr))
        return Ratio(*number.limit_denominator(LARGEST_DENOMINATOR).as_integer_ratio())
    if type(expr).__name__ not in _FUNCTIONS:
        raise ModelError(f"PyTorch's trace depends on {expr}, which cannot be checked; fix the sizes in it")
    return _FUNCTIONS[type(expr).__name__](*(_evaluate(x, symbols) for x in expr.args))


def _conditions(program: Any, environment: Any, least_bound: int) -> Iterator[Any]:
    yield from (guard.expr for guard in environment.guards)
    yield from (x.expr for asserts in environment.deferred_runtime_asserts.values() for x in asserts)
    for size, bounds in program.range_constraints.items():
        if bounds.lower.is_Integer and bounds.lower >= least_bound:
            yield sympy.Ge(size, bounds.lower, evaluate=False)
        if bounds.upper.is_Integer and bounds.upper < dims.MAX_SIZE:
            yield sympy.Le(size, bounds.upper, evaluate=False)


def with_guards(model: Model, program: Any, examples: Mapping[str, Any], least_bound: int) -> Model:
    """`model`, refusing the sizes that `program` does not hold for. `examples` has its traced inputs by name.

    Lower bounds under `least_bound` are not checked.
    """
    traced = [
        (name, axis, size.node)
        for name, example in examples.items()
        for axis, size in (enumerate(example.shape) if isinstance(example, torch.Tensor) else [(None, example)])
        if isinstance(size, torch.SymInt) and name in model.input_names
    ]
    if not traced:
        return model
    environment, copies = traced[0][2].shape_env, dict[Value, Value]()

    def copied(node: Node, *inputs: Value) -> tuple[Value, ...]:
        outputs = node.op.apply(*inputs)
        copies.update(zip(node.outputs, outputs))
        return outputs

    def checked(*parameters: Value) -> list[Value]:
        given = dict(zip(model.input_names, parameters))
        symbols: dict[Any, Dim] = {}
        labels, sizes = dict[str, str](), []
        for name, axis, node in sorted(traced, key=lambda x: not x[2].expr.is_Symbol):
            dim = given[name].ints()[0] if axis is None else given[name].shape[axis]
            label = sympy.Symbol(name if axis is None else f"{name}.shape[{axis}]")
            sizes.append((label, dim, node.expr))
            if len(new := node.expr.free_symbols - symbols.keys()) == 1 and (line := node.expr.as_poly(*new)):
                slope, offset = line.all_coeffs()  # `torch.export` lets a size be a line in another
                symbols[line.gen] = (dim - int(offset)) // int(slope)
                labels[str(line.gen)] = str(label) if node.expr.is_Symbol else f"({(label - offset) / slope})"

        def check(condition: Any) -> None:
            if condition.free_symbols <= symbols.keys():  # the others are about sizes that depend on data
                shown = re.sub(r"\w+", lambda word: labels.get(word[0], word[0]), str(condition))
                require(_evaluate(condition, symbols).up, f"PyTorch traced the model only for {shown}")

        for label, dim, expr in sizes:
            symbols[label] = dim
            check(sympy.Eq(label, expr, evaluate=False))
        for condition in dict.fromkeys(_conditions(program, environment, least_bound)):
            check(condition if condition.free_symbols <= symbols.keys() else environment.replace(condition))
        keep_checks()
        return model.graph.inline(*parameters, visit=copied)

    graph = Graph.trace(model.graph.parameters, checked)
    tensors = {name: copies.get(x, x) for name, x in model.tensors.items() if x in copies or x.foldable}
    return Model.of(graph, model.output_names, model.name, model.path, tensors)
