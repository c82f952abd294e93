"""Writing the statements of a C function, with dims evaluated once in each scope."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from opsetc.dtypes import item_size
from opsetc.graph import Dim, dims
from opsetc.graph.dims import Atom, Formula

# Lines of one C function. A longer one takes more than linear time to compile, and its stack frame grows with it.
LONGEST_PART = 200

_PARAMETERS = (
    "opsetc_context *context, const opsetc_tensor *inputs, opsetc_tensor *outputs, char *arena, opsetc_slot *slots, "
    "opsetc_variable *variables"
)
_ATOM_FUNCTIONS = {
    "floordiv": "dim_floordiv({}, {})",
    "min": "dim_min({}, {})",
    "max": "dim_max({}, {})",
    "select": "{} ? {} : {}",
    "power_of_two": "dim_power_of_two({})",
    "zero": "{} == 0",
    "negative": "{} < 0",
}


def string_literal(text: str) -> str:
    """`text` as C. Everything but plain characters is escaped, so a name from a model stays text."""
    escaped = re.sub(
        rb"[^A-Za-z0-9 _.,:;()\[\]'=+<>-]", lambda match: b"\\%03o" % match[0][0], text.encode(errors="replace")
    )
    return f'"{escaped.decode()}"'


def integer_literal(number: int) -> str:
    return "INT64_MIN" if number <= -(2**63) else f"{min(number, 2**63 - 1)}"


def integer_array(elements: Sequence[str]) -> str:
    return f"(int64_t[]){{{', '.join(elements) or '0'}}}"


def integer_type(dtype: str) -> str:
    return "uint8_t" if dtype == "bool" else f"{dtype}_t"


def byte_count(sizes: Iterable[str], dtype: str) -> str:
    return reduce("dim_mul({}, {})".format, sizes, str(item_size(dtype)))


class Compound(NamedTuple):
    opening: str
    statements: list[str | Compound]


class Function:
    """The `run` of an `opsetc_model`. Its variables are one array, so any stretch of it can become a function."""

    def __init__(self) -> None:
        self._statements: list[str | Compound] = []
        self._known: ChainMap[Hashable, str] = ChainMap()  # atoms and formulas, with their variables
        self._variables = 0

    def source(self, name: str) -> str:
        parts: list[str] = []

        def lines_of(statements: Iterable[str | Compound]) -> list[str]:
            calls: list[str] = []
            lines: list[str] = []
            for x in statements:
                if len(lines) >= LONGEST_PART and (isinstance(x, str) or not x.opening.startswith("else")):
                    part = f"{name}_part{len(parts)}"
                    parts.append(_definition(f"{part}({_PARAMETERS}, char *weights, int64_t *v)", lines))
                    calls.append(f"TRY({part}(context, inputs, outputs, arena, slots, variables, weights, v));")
                    lines = []
                lines += [x] if isinstance(x, str) else _braced(x.opening, lines_of(x.statements))
            return calls + lines

        declarations = ["char *weights = addresses.weights;", f"int64_t v[{max(self._variables, 1)}];"]
        whole = _definition(f"{name}({_PARAMETERS})", declarations + lines_of(self._statements))
        return "".join([*parts, whole])

    def line(self, text: str) -> None:
        self._statements.append(text)

    @contextmanager
    def block(self, opening: str = "") -> Iterator[None]:
        outer, self._statements, self._known = self._statements, [], self._known.new_child()
        yield
        outer.append(Compound(opening, self._statements))
        self._statements, self._known = outer, self._known.parents

    def variable(self, initial: str, type: str = "int64_t") -> str:
        name = f"v[{self._variables}]" if type == "int64_t" else f"(*({type} *)&v[{self._variables}])"
        self._variables += 1
        self.line(f"{name} = {initial};")
        return name

    def is_new(self, key: Hashable) -> bool:
        """Whether no statement that is sure to have run by here asked this for the same key."""
        is_new = key not in self._known
        self._known[key] = self._known.get(key, "")
        return is_new

    def bind(self, atom: Atom, expression: str) -> None:
        self._known[atom] = self.variable(expression)

    def is_bound(self, atom: Atom) -> bool:
        return atom in self._known

    def dim(self, dim: Dim) -> str:
        """An expression for `dim`. Its arithmetic saturates, so a hostile size fails a check and cannot wrap round."""
        if isinstance(dim, Formula) and not dims.as_atom(dim):  # the driver is not optimised, so nothing else shares it
            if dim not in self._known:
                self._known[dim] = self.variable(self._polynomial(dim))
            return self._known[dim]
        return self._polynomial(dim)

    def _polynomial(self, dim: Dim) -> str:
        products = []
        for monomial, factor in dims.terms(dim):
            factors = [*map(self._atom, monomial), *[integer_literal(factor)] * (factor != 1 or not monomial)]
            products.append(reduce("dim_mul({}, {})".format, factors))
        return reduce("dim_add({}, {})".format, products)

    def _atom(self, atom: Atom) -> str:
        pending = [atom]  # atoms nest as deeply as the graph is long, which is too deep for recursion
        while pending:
            inner = pending.pop()
            if self.is_bound(inner):
                continue
            assert inner.kind != "symbol", f"the symbol {inner.dim} is used before it is known"
            used = (x for dim in inner.arguments for monomial, _ in dims.terms(dim) for x in monomial)
            if missing := [x for x in used if not self.is_bound(x)]:
                pending += [inner, *missing]
            else:
                self.bind(inner, _ATOM_FUNCTIONS[inner.kind].format(*map(self.dim, inner.arguments)))
        return self._known[atom]


def _braced(opening: str, lines: Iterable[str]) -> list[str]:
    return [f"{opening} {{".lstrip(), *(f"  {line}" for line in lines), "}"]


def _definition(signature: str, lines: Iterable[str]) -> str:
    return "\n".join(_braced(f"static int {signature}", [*lines, "return 0;"])) + "\n"
