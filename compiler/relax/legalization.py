"""A graph as calls of TIR functions, with the fusion and templates that `opsetc.compile` uses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, Self

import tvm_ffi
from tvm import relax, tirx

from opsetc.dtypes import storage_type
from opsetc.errors import ModelError
from opsetc.graph import Dim, Graph, Node, Operation, TensorType, Value, dims
from opsetc.graph.nodes import Assert, Dims
from opsetc.graph.tracing import Check, describe
from opsetc.lowering.driver import failure_message
from opsetc.lowering.kernel_cache import KernelCache
from opsetc.lowering.plan import Plan, Step
from opsetc.relax.launchers import GpuLauncher, Launcher, Parameter
from opsetc.relax.packing import Packing, raw_constant
from opsetc.relax.sizes import expression, is_packed, relax_type
from opsetc.relax.translation import NO_STATE, Translation
from opsetc.relay_ops.core.control_flow import Branch, Repeat
from opsetc.relay_ops.core.shapes import View
from opsetc.relay_ops.core.state import Stateful
from opsetc.relay_ops.kernel import Expr, lift, maximum
from opsetc.relay_ops.kernel.tensor import Storage
from opsetc.schedules import Options, backend_for

SHORT_WORK = 200_000  # of `Kernel.work`: some 10 us, beside 0.3 us for the instructions round a call (Zen 5)
MOST_STEPS = 32  # in one launcher


class Toolchain:
    """What the graphs of one module share."""

    def __init__(self, target: Any, options: Options) -> None:
        self.target, self.options = target, options
        self.kernel_cache, self.packing = KernelCache(backend_for(options)), Packing(options.cpu)
        self.is_tuned: dict[str, bool] = {}  # for each workload that has been met


class Legalization(Translation):
    def __init__(self, builder: Any, toolchain: Toolchain, is_pure: bool = True) -> None:
        super().__init__(builder, is_pure)
        self._toolchain = toolchain
        self._memory: dict[Value, Any] = {}  # tensors that hold those elements, but have another shape or type
        self._owners: dict[Value, Value] = {}  # of the memory that views share
        self._given_out: set[Value] = set()
        self._checks: list[tuple[Node, Check]] = []  # that wait for the next launcher

    @staticmethod
    def expands(op: Operation, inputs: Sequence[Value]) -> bool:
        return True

    def for_body(self) -> Self:
        return type(self)(self.builder, self._toolchain, self.is_pure)

    def write_steps(self, graph: Graph) -> None:
        plan = Plan(graph, self._toolchain.kernel_cache)
        self._owners.update(plan.owner)
        for value in (None, *graph.parameters):
            self._checks += plan.checks[value]
        end = 0
        for steps in self._batches(plan):
            node, end = steps[0].node, end + len(steps)
            outputs = [value for step in steps for value in step.node.outputs]
            if with_kernels := [step for step in steps if step.group]:
                self._compute(with_kernels, {x for x in outputs if plan.last_step[plan.owner_of(x)] >= end})
            elif isinstance(node.op, Branch | Repeat):
                self._guard(node.inputs[0])
                self._node(node)
            elif isinstance(node.op, Assert):
                self._memory[node.outputs[0]] = self._memory_of(node.inputs[0])
            elif isinstance(node.op, Dims):
                self._memory_of(node.outputs[0])
            elif not isinstance(node.op, View):
                problem = f"no template with the key {node.op.schedule!r} accepts it"
                raise ModelError(f"{node}: {NO_STATE if isinstance(node.op, Stateful) else problem}")
            for value in outputs:
                self._checks += plan.checks[value]
        self._measure([x.shape for x in graph.results])
        self._guard(*graph.results[:1])

    # Tensors

    def tensor(self, value: Value) -> Any:
        if value not in self.tensors and not value.foldable:
            memory = self._memory_of(value)
            self._measure([value.shape])
            type = relax_type(value, self.sizes)
            if not tvm_ffi.structural_equal(memory.ty, type):
                memory = self.builder.emit(relax.op.memory.view(memory, type.shape))
            self.tensors[value] = memory
        return super().tensor(value)

    def unshared_tensor(self, value: Value) -> Any:
        """Like `tensor`, but no constant, argument or earlier result has its memory."""
        tensor, owner = self.tensor(value), self._owners.get(value, value)
        is_new = owner.node and not (
            owner.foldable or isinstance(owner.op, Branch | Repeat) or owner in self._given_out
        )
        self._given_out.add(owner)
        if is_new:
            return tensor
        return self.builder.emit(relax.call_dps_packed("runtime.TVMTensorCopyFromTo", [tensor], tensor.ty))

    def _memory_of(self, value: Value) -> Any:
        value = value if value in self.tensors else self._owners.get(value, value)
        if value in self.tensors:
            return self.tensors[value]
        if value not in self._memory and value.foldable:
            self._memory[value] = raw_constant(value.array())
        elif value not in self._memory:  # it holds dims, or is a shape that stands for a tensor
            self._memory[value] = self._integers("dims", value.type, lambda code: [*map(code.dim, value.ints())])
        return self._memory[value]

    # Calls

    def _batches(self, plan: Plan) -> Iterator[list[Step]]:
        """Short steps share a launcher, since the virtual machine would take longer than their kernels."""

        def is_short(step: Step) -> bool:
            if self._toolchain.options.gpu or any(plan.checks[x] or plan.symbols[x] for x in step.node.outputs):
                return False
            if not step.entry:
                return isinstance(step.node.op, View)
            kernels = [x for x in step.entry.kernels if not x.is_preparation]
            sizes = [x.tasks for x in kernels] + [x.size for x in step.entry.storages]
            sizes += [x.size for x in step.node.outputs]
            return dims.is_static(*sizes) and sum(int(x.tasks) * x.work for x in kernels) < SHORT_WORK

        for are_short, group in groupby(plan.steps, is_short):
            steps, length = list(group), MOST_STEPS if are_short else 1
            yield from (steps[first : first + length] for first in range(0, len(steps), length))

    def _compute(self, steps: Sequence[Step], read_later: set[Value]) -> None:
        packed = [self._toolchain.packing.constants_of(step) for step in steps]
        made = [value for step in steps for value in step.node.outputs]
        kept = [value for value in made if value in read_later or len(steps) == 1]
        working = [
            [x for x in step.entry.storages if x.kind in ("temporary", "prepared") and x not in constants]
            for step, (constants, _) in zip(steps, packed)
            if step.entry
        ]
        self._measure([*(value.shape for value in made), *([x.size] for storages in working for x in storages)])
        with self._launcher() as code:
            places = {value: code.output(_held_as(value)) for value in kept}
            passing = [value for value in made if value not in places]
            places.update(zip(passing, code.parts_of_one_output([_held_as(value) for value in passing])))
            for step, (constants, kernels), storages in zip(steps, packed, working):
                assert step.group and step.entry
                if choice := step.entry.summary.choice:
                    self._toolchain.is_tuned[choice.workload] = choice.is_tuned
                tensors: dict[Storage, Parameter] = {x: code.output(_flat(x)) for x in storages}
                for storage in (x for kernel in kernels for x in kernel.storages):
                    if storage.value:
                        value = step.binding[storage.value]
                        place = places.get(self._owners.get(value, value))
                        tensors[storage] = place or code.input(self._memory_of(value), value.type)
                    elif storage in constants:
                        tensors[storage] = code.input(constants[storage], _flat(storage))
                code.run(kernels, tensors, describe(step.group.anchor.name, step.group.anchor.op.name))
        names = dict.fromkeys(step.group.anchor.op.name for step in steps if step.group)
        self._memory.update(zip(kept, self._call(code, "_".join(names), len(kept))))

    @contextmanager
    def _launcher(self) -> Iterator[Launcher]:
        target, options = self._toolchain.target, self._toolchain.options
        checks, self._checks = self._checks, []
        with (GpuLauncher if options.gpu else Launcher).writing(target, self.sizes, self._memory_of) as code:
            for node, check in checks:
                code.check(code.dim(check.condition) != 0, failure_message(node, check))
            yield code

    def _call(self, code: Launcher, name: str, results: int = 1) -> list[Any]:
        def size(dim: Dim) -> Any:  # the outputs are allocated before the launcher can refuse a negative one
            found = expression(dim, self.sizes)
            return found if dims.bounds(dim)[0] >= 0 or dim in self.sizes else tirx.max(found, 0)

        types = [relax.TensorType([*map(size, x.type.shape)], x.type.dtype) for x in code.outputs]
        return self.fields(relax.call_tir(self.builder.add_func(code.function(), name), code.arguments, types), results)

    def _integers(self, name: str, type: TensorType, elements: Callable[[Launcher], Sequence[Expr]]) -> Any:
        with self._launcher() as code:
            code.write_integers(code.output(type), elements(code))
        return self._call(code, name)[0]

    def _measure(self, shapes: Sequence[Sequence[Dim]]) -> None:
        """Give Relax a variable for each size that depends on elements, or is too involved for its shapes."""
        unknown = list(dict.fromkeys(x for shape in shapes for x in shape if expression(x, self.sizes) is None))
        if not unknown:
            return

        def sizes(code: Launcher) -> list[Expr]:
            for shape in shapes:
                code.check_size(shape)
            return [maximum(code.dim(dim), 0) for dim in unknown]

        tensor = self._integers("measure", TensorType([len(unknown)], "int64"), sizes)
        self.sizes.update(zip(unknown, self._as_sizes(tensor, len(unknown))))

    def _as_sizes(self, tensor: Any, count: int) -> list[Any]:
        """A new variable for each element."""
        shape = relax.call_pure_packed("vm.builtin.tensor_to_shape", tensor, ty_args=relax.ShapeType(ndim=count))
        variables = [tirx.Var("size", "int64") for _ in range(count)]
        self.builder.match_cast(shape, relax.ShapeType(variables))
        return variables

    def _guard(self, value: Value | None = None) -> None:
        """Run the checks that wait, and make the tensor of `value` depend on them, so that no pass drops them."""
        if not self._checks:
            return
        verdict = self._integers("check", TensorType([1], "int64"), lambda code: [lift(0)])
        if value is not None:
            tensor = self.tensor(value)
            # Only through a view does TVM's memory planner see that the tensor is still in use.
            (zero,) = self._as_sizes(verdict, 1)
            self.tensors[value] = self.builder.emit(relax.op.memory.view(tensor, relative_byte_offset=zero))


def _held_as(value: Value) -> TensorType:
    """Relax would pack elements of under 8 bits."""
    return TensorType(value.shape, storage_type(value.dtype)) if is_packed(value) else value.type


def _flat(storage: Storage) -> TensorType:
    return TensorType([storage.size], storage_type(storage.dtype))
