"""Integers that may be known only at run time: sizes, axes, pads and the like.

A `Dim` is an `int` or a `Formula`, a polynomial over atoms. Arithmetic gives an `int` whenever the result is certain,
so the same shape rule serves static shapes, named dimensions and shapes that arrive in a tensor.

`a == b` says whether two dims are *provably* equal. `equal(a, b)`, `a < b` and the like are conditions: dims that are
0 or 1, for `select` and `require`. Using an uncertain one in an `if` raises `ModelError`.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, NoReturn, TypeAlias

from opsetc.errors import ModelError
from opsetc.limits import MAX_FORMULA_BITS
from opsetc.limits import MAX_SIZE as MAX_SIZE

LONGEST_TEXT, DEEPEST_TEXT, MOST_FACTORS = 64, 3, 6  # of a formula in a message
MOST_TERMS = 256  # of a product that is multiplied out

serials = itertools.count()  # creation order, shared with values and nodes


class Source(NamedTuple):
    """Where a symbol gets its value: the size of axis `position` of a tensor, or its element at that flat position."""

    value: Any
    is_element: bool
    position: int


class Atom:
    """A symbol, or a function of dims that no polynomial can express. Equal atoms are one object."""

    __slots__ = ("__weakref__", "arguments", "high", "kind", "low", "name", "origin", "serial", "source", "symbols")

    def __init__(self, kind: str, arguments: tuple[Dim, ...], low: int, high: int, name: str = "") -> None:
        self.kind, self.arguments, self.low, self.high, self.name = kind, arguments, low, high, name
        self.serial = next(serials)
        self.origin = self.serial  # shared by the symbols that stand for one size of the file's
        self.source: Source | None = None
        self.symbols: frozenset[Atom] = symbols(*arguments) if arguments else frozenset([self])

    @property
    def label(self) -> str:
        """What a user knows a symbol by, if anything."""
        if self.name or not (source := self.source) or source.is_element or source.value.node or not source.value.name:
            return self.name
        return f"{source.value.name}.shape[{source.position}]"

    @property
    def dim(self) -> Formula:
        return Formula((((self,), 1),))


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


class Formula:
    """A dim that is not a constant."""

    __slots__ = ("_hash", "high", "low", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms, self._hash = terms, hash(terms)
        self.low = self.high = 0
        for monomial, factor in terms:
            low = high = factor
            for atom in monomial:
                corners = (low * atom.low, low * atom.high, high * atom.low, high * atom.high)
                low, high = min(corners), max(corners)
            self.low += low
            self.high += high
            if max(len(monomial), low.bit_length(), high.bit_length()) > MAX_FORMULA_BITS:
                raise ModelError(
                    f"a size is a product of dynamic sizes that passes the limit of {MAX_FORMULA_BITS} bits"
                )

    def __add__(self, other: Dim) -> Dim:
        return _collect(self.terms + terms(other)) if _is_dim(other) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        if not _is_dim(other):
            return NotImplemented
        counts = len(self.terms), len(terms(other))
        if min(counts) > 1 and math.prod(counts) > MOST_TERMS:
            return _sealed(self) * _sealed(other)
        pairs = itertools.product(self.terms, terms(other))
        return _collect((tuple(sorted(a + b, key=_serial)), p * q) for (a, p), (b, q) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other) if _is_dim(other) else NotImplemented

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __abs__(self) -> Dim:
        return maximum(self, -self)

    def __lt__(self, other: Dim) -> Dim:
        return _negative(self - other) if _is_dim(other) else NotImplemented

    def __gt__(self, other: Dim) -> Dim:
        return _negative(other - self) if _is_dim(other) else NotImplemented

    def __le__(self, other: Dim) -> Dim:
        return self < other + 1

    def __ge__(self, other: Dim) -> Dim:
        return self > other - 1

    def __eq__(self, other: object) -> bool:
        return self.terms == other.terms if isinstance(other, Formula) else NotImplemented

    def __hash__(self) -> int:
        return self._hash

    def __bool__(self) -> NoReturn:
        raise ModelError(f"needs the value of {self} at compile time; fix the input shapes, or make it a constant")

    def __index__(self) -> int:
        self.__bool__()

    def __repr__(self) -> str:
        """As a person would write it, or "?" if that would be of no help."""
        if (atom := as_atom(self)) and atom.kind == "symbol":
            return atom.name or "?"
        text = _comparison(self) or _spelled(self, DEEPEST_TEXT)
        return "?" if "?" in text or len(text) > LONGEST_TEXT else text


Dim: TypeAlias = int | Formula
_atoms: weakref.WeakValueDictionary[tuple[str, tuple[Dim, ...]], Atom] = weakref.WeakValueDictionary()


def symbol(name: str = "", low: int = 0, high: int = MAX_SIZE) -> Formula:
    """A new unknown, distinct from all others. The first value that has it as a size becomes its source."""
    return Atom("symbol", (), low, high, name).dim


def copy_of(atom: Atom) -> Formula:
    """A new unknown for the same size of a model's inputs, so that `shapes` fixes both at once."""
    copy = Atom("symbol", (), atom.low, atom.high, atom.name)
    copy.origin = atom.origin
    return copy.dim


def as_atom(dim: Dim) -> Atom | None:
    """The atom that `dim` consists of, if it is nothing more."""
    match terms(dim):
        case (((atom,), 1),):
            return atom
    return None


def terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Formula) else (((), int(dim)),)


def symbols(*dims: Dim) -> frozenset[Atom]:
    formulas = (dim for dim in dims if isinstance(dim, Formula))
    return frozenset().union(*(atom.symbols for dim in formulas for monomial, _ in dim.terms for atom in monomial))


def bounds(dim: Dim) -> tuple[int, int]:
    return (dim.low, dim.high) if isinstance(dim, Formula) else (int(dim), int(dim))


def is_static(*dims: Dim) -> bool:
    return not any(isinstance(dim, Formula) for dim in dims)


def is_size(dim: Dim) -> bool:
    """Whether `dim` is worked out from the sizes of tensors alone, so that it stands for a size and not for a flag."""
    if not isinstance(dim, Formula):
        return dim >= 0
    return dim.high > 0 and not any(atom.source and atom.source.is_element for atom in symbols(dim))


def certain(condition: Dim) -> bool:
    """Whether `condition` holds whatever happens at run time."""
    return not isinstance(condition, Formula) and bool(condition)


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def equal(a: Dim, b: Dim) -> Dim:
    difference = a - b
    if not isinstance(difference, Formula):
        return int(difference == 0)
    common = math.gcd(*(factor for monomial, factor in difference.terms if monomial))
    if difference.low > 0 or difference.high < 0 or dict(difference.terms).get((), 0) % common:
        return 0
    if (difference.low, difference.high) == (0, 1):
        return 1 - difference
    return _function("zero", (difference if difference.terms[-1][1] > 0 else -difference,), 0, 1)


def all_of(*conditions: Dim) -> Dim:
    result: Dim = 1
    for condition in conditions:
        result = minimum(result, condition)
    return result


def any_of(*conditions: Dim) -> Dim:
    result: Dim = 0
    for condition in conditions:
        result = maximum(result, condition)
    return result


def select(condition: Dim, then: Dim, otherwise: Dim) -> Dim:
    if not isinstance(condition, Formula):
        return then if condition else otherwise
    if then == otherwise:
        return then
    ends = (*bounds(then), *bounds(otherwise))
    return _function("select", (condition, then, otherwise), min(ends), max(ends))


def pick(position: Dim, options: Sequence[Dim]) -> Dim:
    """`options[position]`, for a position that is known to be in range."""
    if not isinstance(position, Formula):
        return options[position]
    result = options[-1]
    for i, option in enumerate(options[:-1]):
        result = select(equal(position, i), option, result)
    return result


def minimum(a: Dim, b: Dim) -> Dim:
    return _extreme("min", min, a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return _extreme("max", max, a, b)


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(dim, low), high)


def ceildiv(a: Dim, b: Dim) -> Dim:
    return floordiv(a + b - 1, b)


def round_up(dim: Dim, multiple: int) -> Dim:
    return ceildiv(dim, multiple) * multiple


def power_of_two(dim: Dim) -> Dim:
    """The least one that is no smaller than `dim`."""
    if not isinstance(dim, Formula):
        return 1 << max(int(dim) - 1, 0).bit_length()
    return _function("power_of_two", (dim,), int(power_of_two(dim.low)), int(power_of_two(dim.high)))


def floordiv(a: Dim, b: Dim) -> Dim:
    """`a // b`, and 0 where `b` is 0, so that the unused side of a `select` is harmless."""
    if b == 0 or a == 0:
        return 0
    if isinstance(b, Formula):
        if a == b:
            return 1
        if (quotient := _exact_quotient(a, b)) is not None:
            return quotient
        largest = max(map(abs, bounds(a)))
        return _function("floordiv", (a, b), 0 if bounds(a)[0] >= 0 and b.low >= 0 else -largest, largest)
    if not isinstance(a, Formula):
        return int(a) // int(b)
    if b < 0:
        return floordiv(-a, -b)
    whole = _collect((monomial, factor // b) for monomial, factor in a.terms if factor % b == 0 or not monomial)
    rest = a - whole * b
    if not isinstance(rest, Formula):
        return whole
    offset = dict(rest.terms).get((), 0)
    inner = as_atom(rest - offset)
    if inner and inner.kind == "floordiv" and certain(inner.arguments[1] > 0):  # chains of strided layers
        dividend, divisor = inner.arguments
        return whole + floordiv(dividend + offset * divisor, divisor * b)
    return whole + _function("floordiv", (rest, int(b)), rest.low // b, rest.high // b)


_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "floordiv": floordiv,
    "min": minimum,
    "max": maximum,
    "select": select,
    "power_of_two": power_of_two,
    "zero": lambda dim: equal(dim, 0),
    "negative": lambda dim: _negative(dim),
}


def substitute(dim: Dim, values: Mapping[Atom, Dim]) -> Dim:
    """`dim` with `values` in place of those symbols."""
    done = {atom: value for atom, value in values.items() if value != atom.dim}
    touched = symbols(*(atom.dim for atom in done))

    def of_dim(dim: Dim) -> Dim:
        return sum(factor * product(done.get(x, x.dim) for x in monomial) for monomial, factor in terms(dim))

    # Atoms nest as deeply as the graph is long, which is too deep for recursion. Each is newer than its arguments.
    affected: set[Atom] = set()
    pending = [dim]
    while pending:
        for atom in (atom for monomial, _ in terms(pending.pop()) for atom in monomial):
            if atom.arguments and atom not in affected and atom not in done and not atom.symbols.isdisjoint(touched):
                affected.add(atom)
                pending += atom.arguments
    for atom in sorted(affected, key=_serial):
        done[atom] = _FUNCTIONS[atom.kind](*map(of_dim, atom.arguments))
    return of_dim(dim)


def _is_dim(other: object) -> bool:
    return isinstance(other, int | Formula | Integral)


def _serial(atom: Atom) -> int:
    return atom.serial


def _collect(parts: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = defaultdict(int)
    for monomial, factor in parts:
        sums[monomial] += factor
    kept = sorted((term for term in sums.items() if term[1]), key=lambda term: tuple(map(_serial, term[0])))
    return Formula(tuple(kept)) if any(monomial for monomial, _ in kept) else sums[()]


def _function(kind: str, arguments: tuple[Dim, ...], low: int, high: int) -> Dim:
    if low == high:
        return low
    atom = _atoms.get((kind, arguments))
    if atom is None:
        atom = _atoms[kind, arguments] = Atom(kind, arguments, low, high)
    return atom.dim


def _sealed(dim: Dim) -> Dim:
    """`dim` as one atom. A product of n sums would otherwise have 2**n terms."""
    return _function("max", (dim, dim), *bounds(dim))


def _negative(dim: Dim) -> Dim:
    low, high = bounds(dim)
    return _function("negative", (dim,), int(high < 0), int(low < 0))


def _extreme(kind: str, choose: Callable[[int, int], int], a: Dim, b: Dim) -> Dim:
    low, high = bounds(a - b)
    if low >= 0 or high <= 0:
        result = a if (low >= 0) == (kind == "max") else b
        return result if isinstance(result, Formula) else int(result)
    for one, other in ((a, b), (b, a)):
        if (atom := as_atom(one)) and atom.kind in ("min", "max") and other in atom.arguments:
            return one if atom.kind == kind else other
    ordered = sorted((a, b), key=lambda dim: [(tuple(map(_serial, monomial)), n) for monomial, n in terms(dim)])
    return _function(kind, tuple(ordered), *map(choose, bounds(a), bounds(b)))


def _exact_quotient(a: Dim, b: Formula) -> Dim | None:
    """`a / b` by polynomial division, if it leaves no remainder."""

    def leading(dim: Dim) -> tuple[Monomial, int]:
        return max(terms(dim), key=lambda term: (len(term[0]), sorted(map(_serial, term[0]), reverse=True)))

    divisor, scale = leading(b)
    quotient: Dim = 0
    while a != 0:
        monomial, factor = leading(a)
        if factor % scale or Counter(divisor) - Counter(monomial):
            return None
        step = _collect([(tuple((Counter(monomial) - Counter(divisor)).elements()), factor // scale)])
        quotient, a = quotient + step, a - step * b
    return quotient


def _comparison(condition: Formula) -> str | None:
    for dim, signs in ((condition, {"zero": "==", "negative": "<"}), (1 - condition, {"zero": "!=", "negative": ">="})):
        if (atom := as_atom(dim)) and atom.kind in signs:
            left = _collect(term for term in terms(atom.arguments[0]) if term[1] > 0)
            sign, right = signs[atom.kind], left - atom.arguments[0]
            if atom.kind == "negative" and dict(terms(right)).get(()) == 1:
                sign, right = {"<": "<=", ">=": ">"}[sign], right - 1
            return f"{_spelled(left, DEEPEST_TEXT)} {sign} {_spelled(right, DEEPEST_TEXT)}"
    return None


def _spelled(dim: Dim, depth: int) -> str:
    if isinstance(dim, Formula) and (depth == 0 or sum(len(monomial) for monomial, _ in dim.terms) > MOST_FACTORS):
        return "?"
    text = ""
    for monomial, factor in sorted(terms(dim), key=lambda term: (term[1] < 0, -len(term[0]))):
        number = [str(abs(factor)) if abs(factor) < 2**128 else "?"] * (abs(factor) != 1 or not monomial)
        is_alone = len(number) + len(monomial) == 1 and (factor > 0 or bool(text))
        text += "-" if factor < 0 else "+" * bool(text)
        text += "*".join([*number, *(_spelled_atom(atom, depth, is_alone) for atom in monomial)])
    return text


def _spelled_atom(atom: Atom, depth: int, is_alone: bool) -> str:
    kind, arguments = atom.kind, atom.arguments
    if kind == "symbol":
        return atom.label or "?"
    if kind == "select" and arguments[0] == equal(arguments[2], 1):  # how two sizes broadcast
        kind, arguments = "max", arguments[1:]
    if kind in ("select", "zero", "negative"):
        return "?"
    texts = [_spelled(argument, depth - 1) for argument in dict.fromkeys(arguments)]
    if kind == "floordiv":
        quotient = "//".join(text if text.isidentifier() or text.isdecimal() else f"({text})" for text in texts)
        return quotient if is_alone else f"({quotient})"
    return f"{kind * (len(texts) == len(arguments))}({', '.join(texts)})"
