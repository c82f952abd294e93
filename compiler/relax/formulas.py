"""Dims that are more than Relax's shapes can say: as the attribute of an op, and as statements of a kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opsetc.dtypes import ElementType
from opsetc.graph import Dim, Value, dims, vector
from opsetc.graph.dims import Atom
from opsetc.graph.nodes import Dims, objects
from opsetc.relay_ops.declaration import INTERNAL, Op, op
from opsetc.relay_ops.kernel import Expr, const, maximum, minimum, select
from opsetc.relay_ops.kernel.expr import intrinsic

Polynomial = tuple[tuple[int, ...], ...]  # each term is a factor, then the numbers of the steps that it multiplies


def _power_of_two(a: Expr) -> Expr:
    zeros = intrinsic("llvm.ctlz", maximum(a, 1) - 1, const(False, "bool"))
    return 1 << minimum(64 - zeros, 62)


# For each kind of atom: the function on dims, and on a kernel's expressions.
FUNCTIONS: dict[str, tuple[Callable[..., Dim], Callable[..., Expr]]] = {
    "floordiv": (dims.floordiv, lambda a, b: select(b == 0, 0, select(b == -1, -a, a // b))),
    "min": (dims.minimum, minimum),
    "max": (dims.maximum, maximum),
    "select": (dims.select, lambda condition, a, b: select(condition != 0, a, b)),
    "power_of_two": (dims.power_of_two, _power_of_two),
    "zero": (lambda a: dims.equal(a, 0), lambda a: (a == 0).astype("int64")),
    "negative": (lambda a: a < 0, lambda a: (a < 0).astype("int64")),
}


def atoms_in(formulas: Sequence[Dim], stop: Callable[[Atom], bool] = lambda atom: False) -> list[Atom]:
    """The atoms of `formulas`, each after those that it is made from, not looking inside those that `stop` picks."""
    found: set[Atom] = set()
    pending = list(formulas)
    while pending:
        new = {atom for monomial, _ in dims.terms(pending.pop()) for atom in monomial} - found
        found |= new
        pending += [argument for atom in new if not stop(atom) for argument in atom.arguments]
    return sorted(found, key=lambda atom: atom.serial)


class Step(NamedTuple):
    """A function of earlier steps; or the `size` or `element` at (input, position), given as two constants."""

    kind: str
    arguments: tuple[Polynomial, ...]


@op(INTERNAL)
class Formulas(Op):
    """Integers worked out from the sizes and elements of the inputs. It is `Dims` with attributes that TVM can hold."""

    steps: tuple[Step, ...]
    elements: tuple[Polynomial, ...]
    shape: tuple[int, ...]
    dtype: ElementType
    widens_halves = False

    def expand(self, *sources: Value) -> Value:
        done: list[Dim] = []

        def evaluate(polynomial: Polynomial) -> Any:
            return sum(factor * dims.product(done[i] for i in steps) for factor, *steps in polynomial)

        for step in self.steps:
            arguments = [evaluate(argument) for argument in step.arguments]
            if step.kind in FUNCTIONS:
                done.append(FUNCTIONS[step.kind][0](*arguments))
            else:
                source = sources[arguments[0]]
                done.append((source.ints() if step.kind == "element" else source.shape)[arguments[1]])
        return vector(objects([evaluate(element) for element in self.elements]).reshape(self.shape), self.dtype)


def as_formulas(source: Dims) -> Formulas:
    atoms = atoms_in(source.elements)
    number = {atom: i for i, atom in enumerate(atoms)}

    def polynomial(dim: Dim) -> Polynomial:
        return tuple((factor, *(number[atom] for atom in monomial)) for monomial, factor in dims.terms(dim))

    def step(atom: Atom) -> Step:
        if atom.source is None:
            return Step(atom.kind, tuple(map(polynomial, atom.arguments)))
        place = (source.unknowns.index(atom), atom.source.position)
        return Step("element" if atom.source.is_element else "size", tuple(map(polynomial, place)))

    return Formulas(tuple(map(step, atoms)), tuple(map(polynomial, source.elements)), source.shape, source.dtype)
