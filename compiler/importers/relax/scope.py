"""Converting Relax's expressions and bindings, and looking up the values of its variables."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from opsetc import limits
from opsetc.dtypes import TABLE
from opsetc.errors import ModelError
from opsetc.graph import Dim, Value, constant, dims, require
from opsetc.graph.nodes import Assert
from opsetc.graph.subgraph import keep_checks
from opsetc.graph.tracing import budget, keep, named
from opsetc.importers.relax import numbers
from opsetc.importers.relax.converters import MISFITS, REGISTERED, Converter, RelaxCall, Sizes, dtype_of, leaves
from opsetc.importers.relax.loops import loop_step
from opsetc.importers.relax.numbers import as_tensor
from opsetc.importers.relax.topi_kernels import recognise
from opsetc.relay_ops.core.control_flow import branch, repeat
from opsetc.relay_ops.core.shapes import reshape


class Unbound(Exception):
    """Its argument is a variable that is used where nothing defines it."""


@cache
def converters() -> dict[str, Converter]:
    """The converter of each of TVM's ops, by its name."""
    for module in pkgutil.iter_modules(importlib.import_module(__package__).__path__, f"{__package__}."):
        importlib.import_module(module.name)
    return REGISTERED


def bindings_of(body: Any) -> list[Any]:
    return [binding for block in body.blocks for binding in block.bindings]


def kind_of(expr: Any) -> str:
    """What messages call an expression."""
    if not isinstance(expr, tvm.ir.Call):
        return type(expr).__name__
    if not isinstance(expr.op, tvm.ir.Op):
        return f"a call of {_callee_name(expr.op) or 'a function'}"
    callee = _callee_name(expr.args[0]) if expr.op.name.startswith("relax.call_") else ""
    return f"{expr.op.name} of {callee}" if callee else str(expr.op.name)


def _callee_name(callee: Any) -> str:
    if isinstance(callee, tvm.ir.GlobalVar | relax.ExternFunc):
        return repr(str(callee.name_hint if isinstance(callee, tvm.ir.GlobalVar) else callee.global_symbol))
    return ""


@dataclass(frozen=True)
class Scope:
    module: Any  # where called functions are
    values: dict[Any, Any] = field(default_factory=dict)  # of tensors and of sizes, which are variables alike
    # The sizes of inputs that are formulas in variables which nothing here defines.
    formulas: list[tuple[Any, Dim]] = field(default_factory=list)
    callers: tuple[str, ...] = ()

    def unsupported(self, bindings: Iterable[Any]) -> Iterator[tuple[str, str]]:
        """The kind and the name of each binding that nothing converts, here or in what they call."""
        pending, seen = list(bindings), set()
        for binding in pending:
            expr = binding.value
            if isinstance(expr, relax.If):
                pending += bindings_of(expr.true_branch) + bindings_of(expr.false_branch)
            elif isinstance(expr, tvm.ir.Call) and (function := self._function(expr.op)) is not None:
                pending += bindings_of(function.body) if expr.op.name_hint not in seen else []
                seen.add(expr.op.name_hint)
            elif isinstance(expr, relax.Function) or (isinstance(expr, tvm.ir.Call) and not self._knows(expr)):
                yield kind_of(expr), str(binding.var.name)

    def _knows(self, call: Any) -> bool:
        if not isinstance(call.op, tvm.ir.Op):
            return False
        if call.op.name == "relax.call_tir":
            return recognise(call, self.module) is not None
        return call.op.name in converters() or not call.op.name.startswith("relax.")

    def _function(self, callee: Any) -> Any:
        is_defined = isinstance(callee, tvm.ir.GlobalVar) and self.module is not None and callee in self.module
        return self.module[callee] if is_defined and isinstance(self.module[callee], relax.Function) else None

    def run(self, bindings: Iterable[Any]) -> None:
        for binding in bindings:
            is_cast = isinstance(binding, relax.MatchCast)
            with named(str(binding.var.name), "match_cast" if is_cast else kind_of(binding.value)):
                budget().count_node()
                item = self.evaluate(binding.value)
                if is_cast:
                    item = self.match(item, binding.ty)
                else:
                    _check_type(item, binding.var.ty)
                self.values[binding.var] = item
                keep_checks()

    def evaluate(self, expr: Any) -> Any:
        if isinstance(expr, tvm.ir.Var):
            if expr not in self.values:
                raise Unbound(expr)
            return self.values[expr]
        if isinstance(expr, tvm.ir.GenericConst):
            dtype = dtype_of(expr.ty)
            require(TABLE[dtype][2] >= 8, f"tensors of {dtype}, which Relax packs, are not supported")
            return constant(expr.value.numpy())
        if isinstance(expr, relax.ShapeExpr):
            return Sizes(map(self.evaluate, expr.values))
        if isinstance(expr, relax.Tuple):
            return tuple(map(self.evaluate, expr.fields))
        if isinstance(expr, relax.TupleGetItem):
            return self.evaluate(expr.tuple_value)[expr.index]
        if isinstance(expr, tvm.ir.StringImm):
            return str(expr.value)
        if isinstance(expr, relax.SeqExpr):
            self.run(bindings_of(expr))
            return self.evaluate(expr.body)
        if isinstance(expr, relax.If):
            return self._if(expr)
        if isinstance(expr, tvm.ir.Call):
            if not isinstance(expr.op, tvm.ir.Op):
                return self._call_function(expr)
            if expr.op.name.startswith("opsetc."):
                return self._call_own_op(expr)
            if expr.op.name.startswith("relax."):
                return self._call_op(expr)
        require(numbers.is_number(expr), f"{kind_of(expr)} is not supported")
        known = (dim for formula, dim in self.formulas if tvm_ffi.structural_equal(formula, expr))
        return dim if (dim := next(known, None)) is not None else numbers.evaluate(expr, self.evaluate)

    def _call_op(self, call: Any) -> Any:
        require(self._knows(call), f"{kind_of(call)} is not supported")
        if call.op.name == "relax.call_tir" and (kernel := recognise(call, self.module)):
            return kernel.convert(*map(self.evaluate, kernel.arguments))
        arguments = list(map(self.evaluate, call.args))
        try:
            return converters()[call.op.name](RelaxCall(call), *arguments)
        except MISFITS as error:
            raise ModelError(f"its arguments {arguments} and attributes are not supported ({error})") from error

    def _call_own_op(self, call: Any) -> Any:
        from opsetc.relax.attributes import op_of

        op = op_of(call)
        outputs = op.apply(*(as_tensor(self.evaluate(x)) for x in call.args))
        if isinstance(op, Assert):
            keep(*outputs)
        return outputs if isinstance(call.ty, tvm.ir.TupleType) else outputs[0]

    def _call_function(self, call: Any) -> Any:
        function = self._function(call.op)
        require(function is not None, f"{kind_of(call)} is not supported")
        name, arguments = str(call.op.name_hint), list(map(self.evaluate, call.args))
        require(name not in self.callers, f"the function {name!r} calls itself, which is not supported")
        limits.check_depth(len(self.callers) + 1)

        def called(body: Any, arguments: Sequence[Any]) -> Any:
            inner = Scope(self.module, callers=(*self.callers, name))
            inner.bind(function.params, arguments)
            return inner.evaluate(body)

        if (step := loop_step(call, function)) is None:
            return called(function.body, arguments)
        level, *initial = arguments

        def iteration(_: Value, *state: Value) -> list[Value]:
            following = called(step, [level, *state])
            return [following[0], *following]

        return tuple(repeat(-1, initial, iteration, initial[0]))

    def _if(self, expr: Any) -> Any:
        layouts = []

        def side(body: Any) -> list[Value]:
            layouts.append(replace(self, values=dict(self.values)).evaluate(body))
            return list(map(as_tensor, leaves(layouts[-1])))

        condition = numbers.scalar(self.evaluate(expr.cond), "bool")
        keep_checks()
        results = iter(branch(condition, lambda: side(expr.true_branch), lambda: side(expr.false_branch)))

        def like(item: Any) -> Any:
            if type(item) is tuple:
                return tuple(map(like, item))
            result = next(results)
            if isinstance(item, Value | float):
                return result
            return Sizes(result.ints()) if isinstance(item, Sizes) else result.ints()[0]

        return like(layouts[0])

    def bind(self, variables: Sequence[Any], items: Sequence[Any]) -> None:
        """Give parameters their values. The sizes of one may be formulas in those of a later one."""
        for variable, item in zip(variables, items, strict=True):
            self._define_sizes(item, variable.ty)
        for variable, item in sorted(zip(variables, items), key=lambda pair: not numbers.is_number(pair[0])):
            if numbers.is_number(variable) and variable in self.values:
                require(dims.equal(item, self.values[variable]), f"{variable} is not the size that it names")
            else:
                self.values[variable] = self._matched(item, variable.ty)

    def match(self, item: Any, type: Any) -> Any:
        """`item` as a `type`, whose new variables take their values from it. Its other sizes are checked."""
        self._define_sizes(item, type)
        return self._matched(item, type)

    def _define_sizes(self, item: Any, type: Any) -> None:
        if isinstance(type, tvm.ir.TupleType):
            for pair in zip(item, type.fields):
                self._define_sizes(*pair)
        for dim, size in zip(_sizes_held(item), declared_sizes(type) or ()):
            if isinstance(size, tvm.ir.Var):
                self.values.setdefault(size, dim)

    def _matched(self, item: Any, type: Any) -> Any:
        if isinstance(type, tvm.ir.TupleType):
            return tuple(self._matched(*pair) for pair in zip(item, type.fields, strict=True))
        _check_type(item, type)
        sizes = []
        for dim, size in zip(_sizes_held(item), declared_sizes(type) or ()):
            try:
                sizes.append(self.evaluate(size))
            except Unbound:
                self.formulas.append((size, dim))
                sizes.append(dim)
            require(dims.equal(dim, sizes[-1]), f"a size of {item} is not the {size} that its type declares")
        # Where two formulas for a size are checked to be equal, later ops are spared from comparing them again.
        sizes = [dim if dims.is_static(dim) else size for dim, size in zip(_sizes_held(item), sizes)]
        if not sizes or tuple(sizes) == tuple(_sizes_held(item)):
            return item
        keep_checks()
        return reshape(item, sizes) if isinstance(item, Value) else Sizes(sizes)


def declared_sizes(type: Any) -> list[Any] | None:
    """The expressions for the sizes of a tensor's type or a shape's, if it has them."""
    if isinstance(type, relax.TensorType) and type.shape is not None:
        type = type.shape.ty
    return list(type.values) if isinstance(type, relax.ShapeType) and type.values is not None else None


def _sizes_held(item: Any) -> Sequence[Dim]:
    return item.shape if isinstance(item, Value) else item if isinstance(item, Sizes) else ()


def _check_type(item: Any, type: Any) -> None:
    """Refuse a result that contradicts what Relax has inferred, since the op then means something else there."""
    if isinstance(type, tvm.ir.TupleType):
        require(len(item) == len(type.fields), f"it gives {len(item)} results, but is declared as {type}")
        for pair in zip(item, type.fields):
            _check_type(*pair)
    elif isinstance(type, relax.TensorType):
        sizes = [(dim, size) for dim, size in zip(_sizes_held(item), declared_sizes(type) or ()) if dims.is_static(dim)]
        if not (
            isinstance(item, Value)
            and type.ndim in (-1, item.rank)
            and (type.dtype is None or dtype_of(type) == item.dtype)
            and all(dim == size.value for dim, size in sizes if isinstance(size, tirx.IntImm))
        ):
            raise ModelError(f"it gives {item}, but is declared as {type}")
