"""`opsetc.relax.pipeline`."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from opsetc.errors import ModelError
from opsetc.files import StrPath
from opsetc.importers.relax import Converted, can_convert, convert_bindings
from opsetc.importers.relax.scope import Scope
from opsetc.relax.bindings import inputs_of, variables_in, write_run
from opsetc.relax.legalization import Toolchain
from opsetc.relax.mutation import aliases_in, op_name, writes_in_place
from opsetc.relax.targets import options_of
from opsetc.schedules.options import Precision

_log = logging.getLogger("opsetc")


def pipeline(target: Any, records: StrPath | None = None, precision: Precision = "f32") -> Any:
    """A `relax_pipeline` for `tvm.compile`, with the passes, fusion and kernels of `opsetc.compile`.

    It takes our ops and TVM's own. What we have no op for goes through TVM's default pipeline, in the same module.
    `target` is TVM's, and `records` is a file from `tune`.
    """
    target = tvm.target.Target(target)
    options = options_of(target, precision, records)
    rest = relax.get_default_pipeline(target) if options.gpu else relax.get_pipeline("default")

    def run(module: Any, context: Any) -> Any:
        toolchain = Toolchain(target, options)
        with target:
            module = rest(_Partition(module, toolchain).module())
        if records is not None:
            covered, total = sum(toolchain.is_tuned.values()), len(toolchain.is_tuned)
            level = logging.WARNING if total and not covered else logging.INFO
            _log.log(level, "%s covers %d of %d workloads", records, covered, total)
        return module

    return tvm.transform.module_pass(run, opt_level=0, name="opsetc.pipeline")


class _Partition:
    """Replaces each longest run of bindings that the importer takes. The variables that others read stay."""

    def __init__(self, module: Any, toolchain: Toolchain) -> None:
        self._given, self._toolchain, self._builder = module, toolchain, relax.BlockBuilder(module)
        self._constants: dict[Any, Any] = {}  # what earlier runs gave, so that later ones can pack it
        self._defined: set[Any] = set()
        self._is_pure = True
        self._may_share = not writes_in_place(module)

    def module(self) -> Any:
        functions = {name: x for name, x in self._given.functions_items() if isinstance(x, relax.Function)}
        # Functions of other code generators stay as they are. A private one may turn out to be inlined everywhere.
        functions = {name: x for name, x in functions.items() if "Codegen" not in x.attrs}
        pending = [name for name, x in functions.items() if "global_symbol" in x.attrs] or list(functions)
        for name in pending:
            self._defined.clear()
            self._builder.update_func(name, function := self._function(functions[name]))
            pending += [x for x in relax.analysis.all_global_vars(function) if x in functions and x not in pending]
        kept = [str(name.name_hint) for name in pending]
        return relax.transform.DeadCodeElimination(kept)(self._builder.get())

    def _function(self, function: Any) -> Any:
        outer, self._is_pure = self._is_pure, bool(function.is_pure)
        self._defined.update(variables_in(*(x.ty for x in function.params)), function.params)
        body = self._body(function.body, list(function.params))
        self._is_pure = outer
        return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs, function.span)

    def _body(self, body: Any, parameters: Sequence[Any] | None = None) -> Any:
        builder, blocks, outer = self._builder, [], set(self._defined)
        last_reader: dict[Any, Any] = {}
        for binding in (x for block in body.blocks for x in block.bindings):
            last_reader.update(dict.fromkeys(variables_in(binding.value, binding.var.ty), binding))
        last_reader.update(dict.fromkeys(variables_in(body.body)))
        aliases = set() if self._may_share else aliases_in(body)  # a run would give copies of them
        builder.begin_scope(parameters)
        for block in body.blocks:
            is_dataflow = isinstance(block, relax.DataflowBlock)
            builder._begin_dataflow_block() if is_dataflow else builder._begin_binding_block()
            for is_ours, group in groupby(block.bindings, lambda x: x.var not in aliases and self._may_convert(x)):
                bindings = list(group)
                self._convert(bindings, last_reader) if is_ours else self._keep(bindings)
            blocks.append(builder._end_block())
        result = builder.normalize(relax.SeqExpr(blocks, body.body))
        builder.end_scope()
        self._defined = outer
        return result

    def _may_convert(self, binding: Any) -> bool:
        """A quick first answer."""
        if op_name(binding.value) == "relax.assert_op":  # our checks are pure, and go when their run's results do
            return False
        types = [x.ty for x in (binding.var, *relax.analysis.free_vars(binding.value))]
        return all(map(_can_cross, types)) and not any(Scope(self._given).unsupported([binding]))

    def _keep(self, bindings: Sequence[Any]) -> None:
        for binding in bindings:
            value = binding.value
            if isinstance(value, relax.If):
                value = relax.If(value.cond, self._body(value.true_branch), self._body(value.false_branch))
            elif isinstance(value, relax.Function) and "Composite" not in value.attrs:
                value = self._function(value)
            if isinstance(binding, relax.MatchCast):
                self._builder.emit_normalized(relax.MatchCast(binding.var, self._builder.normalize(value), binding.ty))
            else:
                self._builder.emit_normalized(relax.VarBinding(binding.var, self._builder.normalize(value)))
            self._defined.update(variables_in(binding.var.ty))

    def _convert(self, bindings: list[Any], last_reader: dict[Any, Any]) -> None:
        inside = set(bindings)
        outputs = [x.var for x in bindings if x.var in last_reader and last_reader[x.var] not in inside]
        # A `match_cast` in the run may name sizes for what comes after it.
        named = variables_in(*(x.ty for x in bindings if isinstance(x, relax.MatchCast)))
        in_outputs = set(variables_in(*(x.ty for x in outputs)))
        sizes = [x for x in named if x not in self._defined and (x in in_outputs or last_reader.get(x) not in inside)]
        results = [*[relax.ShapeExpr(sizes)] * bool(sizes), *outputs]
        if not results:  # all that is left of them is their checks
            self._keep(bindings)
            return
        if (run := self._converted(bindings, results)) is None:
            self._split(bindings, last_reader)
            return
        builder = self._builder
        is_pure = self._is_pure or builder.current_block_is_dataflow()
        values = write_run(builder, self._toolchain, run, [x.ty for x in results], is_pure, self._may_share)
        if sizes:
            builder.match_cast(values.pop(0), relax.ShapeType(sizes))
            self._defined.update(sizes)
        for variable, value in zip(outputs, map(builder.normalize, values)):
            if isinstance(value, tvm.ir.GenericConst):
                self._constants[variable] = value
            is_same = tvm_ffi.structural_equal(value.ty, variable.ty)
            binding = relax.VarBinding(variable, value) if is_same else relax.MatchCast(variable, value, variable.ty)
            builder.emit_normalized(binding)

    def _converted(self, bindings: list[Any], results: Sequence[Any]) -> Converted | None:
        constants = [relax.VarBinding(x, self._constants[x]) for x in inputs_of(bindings) if x in self._constants]
        try:
            return convert_bindings([*constants, *bindings], inputs_of([*constants, *bindings]), results, self._given)
        except ModelError:
            return None

    def _split(self, bindings: list[Any], last_reader: dict[Any, Any]) -> None:
        """Leave to TVM what the importer refuses on a closer look."""
        if len(bindings) == 1:
            self._keep(bindings)
            return
        parts = [(fits, list(part)) for fits, part in groupby(bindings, lambda x: can_convert(x, self._given))]
        if len(parts) == 1 and parts[0][0]:
            parts = [(True, bindings[: len(bindings) // 2]), (True, bindings[len(bindings) // 2 :])]
        for fits, part in parts:
            self._convert(part, last_reader) if fits else self._keep(part)


def _can_cross(type: Any) -> bool:
    """Whether a run can take and give this type. Tensors that name their device are TVM's to place."""
    if isinstance(type, tvm.ir.TupleType):
        return all(map(_can_cross, type.fields))
    if isinstance(type, tvm.ir.PrimType):
        return str(type.dtype) == "int64"
    return isinstance(type, relax.ShapeType) or (isinstance(type, relax.TensorType) and type.vdevice is None)
