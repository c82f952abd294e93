"""The driver of a GPU's library. Tensors live on the GPU, and visit the host for the kernels that run there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

from opsetc.dtypes import Array, item_size
from opsetc.graph import Graph, Node, OpKind, TensorType, Value
from opsetc.graph.tracing import describe
from opsetc.lowering.c_text import integer_array, integer_type
from opsetc.lowering.driver import Driver, failure_message
from opsetc.lowering.gpu_state_kernels import state_kernels
from opsetc.lowering.kernel_cache import KernelCache
from opsetc.lowering.launcher import Place
from opsetc.lowering.memory import Block, Weights, aligned
from opsetc.lowering.plan import Plan, Step
from opsetc.relay_ops import Op
from opsetc.relay_ops.core.state import AppendState
from opsetc.relay_ops.kernel.code import Kernel
from opsetc.relay_ops.kernel.tensor import Storage
from opsetc.schedules.gpu.code import GpuCode
from opsetc.schedules.gpu.site import gpu_of


class GpuDriver(Driver):
    PREPARE_OUTPUT = "opsetc_gpu_output"

    def __init__(self, kernel_cache: KernelCache, weights: Weights, label: str = "") -> None:
        super().__init__(kernel_cache, weights, label)
        self.gpu_kernels: dict[Kernel, int] = {}  # by their numbers; `kernels` holds the host's
        self.checks: list[str] = []  # the message for each flag
        self.staging_count = self.first_state_kernel = 0
        # The most bytes of any tensor at each offset, by which the runtime fits them to a device's largest buffer.
        self.weight_layout: dict[int, int] = {}
        self.arena_layout: dict[int, int] = {}

    def write_model(self, graph: Graph, input_names: Sequence[str]) -> None:
        super().write_model(graph, input_names)
        self.first_state_kernel = len(self.gpu_kernels)
        for kernel in state_kernels(gpu_of(self._kernel_cache.backend.options)) if self.grows_in_place else ():
            self.gpu_kernels[kernel] = len(self.gpu_kernels)

    def _in_arena(self, block: Block) -> str:
        self.arena_layout[block.offset] = max(self.arena_layout.get(block.offset, 0), block.size)
        return f"opsetc_gpu_arena(context, {block.offset})"

    def _in_weights(self, array: Array) -> str:
        offset = self._weights.add(array)  # an empty array shares that of the next
        self.weight_layout[offset] = max(self.weight_layout.get(offset, 0), aligned(max(array.nbytes, 1)))
        return f"opsetc_gpu_weights(context, {offset})"

    def _note_result(self, plan: Plan, value: Value, place: Place) -> None:
        """A verdict, such as that on an embedding's indices, is checked on the GPU: waiting would rule out a graph."""
        if value not in plan.verdicts or not self.launches:  # in profiles, its time goes to the kernel before
            super()._note_result(plan, value, place)
            return
        ((node, check),) = plan.checks[value]
        pointers = dict.fromkeys(self._checker.storages, place.pointer)
        self._queue(self._checker, pointers, [failure_message(node, check)], len(self.launches) - 1)

    @cached_property
    def _checker(self) -> Kernel:
        with GpuCode.writing(self._kernel_cache.backend.options.gpu, True) as code:
            code.check(code.operand(Value(TensorType([], "bool")))[()], "")
        return code.kernels[0]

    def _read(self, pointer: str, dtype: str, position: int = 0) -> str:
        value, size = self.c.variable("0", integer_type(dtype)), item_size(dtype)
        self.c.line(f"TRY(opsetc_gpu_read(context, &{value}, {pointer} + {position * size}, {size}));")
        return value

    def _write(self, pointer: str, dtype: str, value: str, position: int = 0) -> None:
        self.c.line(
            f"opsetc_gpu_write(context, {pointer} + {position * item_size(dtype)}, {value}, {item_size(dtype)});"
        )

    def _run(self, step: Step, pointer_of: Callable[[Value], str]) -> None:
        assert step.entry and step.group
        op = step.group.anchor.op
        if self.checks and isinstance(op, Op) and op.op_kind is OpKind.PROGRAM and not op.takes_any_values:
            # Kernels go on running after a check has failed, until the host waits and sees it.
            self.c.line("TRY(opsetc_gpu_read(context, 0, 0, 0));")
        if all(kernel.threads for kernel in step.entry.kernels):
            super()._run(step, pointer_of)
            return
        pointers: dict[Storage, str] = {}
        results = []
        for index, storage in enumerate(x for x in step.entry.storages if x.kind != "scratch"):
            value = storage.value and step.binding[storage.value]
            if storage.pack or (value and value.foldable and not value.node):
                pointers[storage] = super()._in_weights(value.array() if value else self._packed(step, storage))
                continue
            is_result = value in step.node.outputs
            pointers[storage] = self.c.variable("0", "char *")
            size = self.c.dim(value.nbytes if value else storage.size * item_size(storage.dtype))
            source = pointer_of(value) if value and (not is_result or isinstance(op, AppendState)) else "0"
            self.c.line(f"TRY(opsetc_gpu_stage(context, {index}, {source}, {size}, &{pointers[storage]}));")
            self.staging_count = max(self.staging_count, index + 1)
            if value and is_result:
                results.append(f"TRY(opsetc_gpu_unstage(context, {pointer_of(value)}, {pointers[storage]}, {size}));")
        for kernel in step.entry.kernels:
            super()._launch(kernel, pointers, step.group.anchor)
        for line in results:
            self.c.line(line)

    def _launch(self, kernel: Kernel, pointers: dict[Storage, str], anchor: Node) -> None:
        messages = [f"{describe(anchor.name, anchor.op.name)}: {message}" for message in kernel.messages]
        self._queue(kernel, pointers, messages, len(self.launches))

    def _queue(self, kernel: Kernel, pointers: dict[Storage, str], messages: list[str], step: int) -> None:
        flags = f"(opsetc_gpu_flags(context) + {len(self.checks)})"
        self.checks += messages
        arguments = [f"(int64_t){flags if x.kind == 'flags' else pointers[x]}" for x in kernel.storages]
        arguments += [self.c.dim(atom.dim) for atom in kernel.atoms]
        number, blocks = self.gpu_kernels.setdefault(kernel, len(self.gpu_kernels)), self.c.dim(kernel.tasks)
        self.c.line(f"opsetc_gpu_launch(context, {step}, {number}, {integer_array(arguments)}, {blocks});")
