"""What PyTorch assumed about dynamic sizes while it traced, as checks.

Python code that branches on a size leaves only one branch in the trace, and a guard. The ONNX exporter drops guards,
so without these checks other sizes would silently get that branch.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import sympy
import torch
from torch.export.graph_signature import ConstantArgument, InputKind

from opsetc.errors import ModelError
from opsetc.graph import Dim, Graph, Node, Value, dims, require
from opsetc.graph.model import Model
from opsetc.graph.subgraph import keep_checks

LARGEST_DENOMINATOR = 10**6  # of a float, such as the scale of an interpolation

Place = tuple[int, int | None]  # the position of an input, and its axis unless it is an integer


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


class Guards:
    """The conditions under which an exported program holds.

    `torch.export` gives every dynamic size a lower bound of 2, to which PyTorch itself does not hold it. Where a
    program comes from there, `checks_two` is False.
    """

    def __init__(self, program: Any, checks_two: bool) -> None:
        traced = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
        given = [x.arg for x in program.graph_signature.input_specs if x.kind == InputKind.USER_INPUT]
        examples = [traced[x.name] for x in given if not isinstance(x, ConstantArgument)]
        nodes = {
            (position, axis): size.node
            for position, example in enumerate(examples)
            for axis, size in (enumerate(example.shape) if isinstance(example, torch.Tensor) else [(None, example)])
            if isinstance(size, torch.SymInt)
        }
        self._sizes: dict[Place, Any] = {place: node.expr for place, node in nodes.items()}
        self._conditions: list[Any] = []
        self.may_be_one: set[Place] = set()  # for these, 1 is known to work as 2 does
        if nodes:
            environment = next(iter(nodes.values())).shape_env
            found = [guard.expr for guard in environment.guards]
            found += [x.expr for asserts in environment.deferred_runtime_asserts.values() for x in asserts]
            for size, bounds in program.range_constraints.items():
                if bounds.lower.is_Integer and bounds.lower > (0 if checks_two else 2):
                    found.append(sympy.Ge(size, bounds.lower, evaluate=False))
                if bounds.upper.is_Integer and bounds.upper < dims.MAX_SIZE:
                    found.append(sympy.Le(size, bounds.upper, evaluate=False))
            own = set().union(*(size.free_symbols for size in self._sizes.values()))
            self._conditions = [x if x.free_symbols <= own else environment.replace(x) for x in dict.fromkeys(found)]

    def telling_one_from_two(self) -> set[Place]:
        """The sizes that have a condition of their own which holds for only one of those."""
        return {
            place
            for place, size in self._sizes.items()
            for x in self._conditions
            if x.free_symbols == {size} and _evaluate(x, {size: 1}) != _evaluate(x, {size: 2})
        }

    def added_to(self, model: Model, inputs: Sequence[str]) -> Model:
        """`model`, refusing other sizes. `inputs` names the program's, of which a cut model may lack some."""
        if not self._sizes:
            return model
        copies: dict[Value, Value] = {}

        def copied(node: Node, *inputs: Value) -> tuple[Value, ...]:
            outputs = node.op.apply(*inputs)
            copies.update(zip(node.outputs, outputs))
            return outputs

        def checked(*parameters: Value) -> list[Value]:
            self._check({inputs.index(x.name): x for x in parameters if x.name in inputs})
            keep_checks()
            return model.graph.inline(*parameters, visit=copied)

        graph = Graph.trace(model.graph.parameters, checked)
        tensors = {name: copies.get(x, x) for name, x in model.tensors.items() if x in copies or x.foldable}
        return Model.of(graph, model.output_names, model.name, model.path, tensors)

    def _check(self, inputs: Mapping[int, Value]) -> None:
        symbols: dict[Any, Dim] = {}
        labels: dict[str, str] = {}

        def check(condition: Any) -> None:
            if condition.free_symbols <= symbols.keys():  # the others are about sizes that depend on data
                shown = re.sub(r"\w+", lambda word: labels.get(word[0], word[0]), str(condition))
                require(_evaluate(condition, symbols).up, f"PyTorch traced the model only for {shown}")

        for (position, axis), size in sorted(self._sizes.items(), key=lambda pair: not pair[1].is_Symbol):
            if x := inputs.get(position):
                label = sympy.Symbol(x.name if axis is None else f"{x.name}.shape[{axis}]")
                symbols[label] = dim = x.ints()[0] if axis is None else x.shape[axis]
                if len(new := size.free_symbols - symbols.keys()) == 1 and (line := size.as_poly(*new)):
                    slope, offset = line.all_coeffs()  # `torch.export` lets a size be a line in another
                    symbols[line.gen] = (dim - int(offset)) // int(slope)
                    labels[str(line.gen)] = str(label) if size.is_Symbol else f"({(label - offset) / slope})"
                check(sympy.Eq(label, size, evaluate=False))
        for size in {self._sizes.get(place) for place in self.may_be_one} & symbols.keys():
            symbols[size] += dims.equal(symbols[size], 1)
        for condition in self._conditions:
            check(condition)
