"""The driver of a GPU's library. Tensors live on the GPU, and visit the host for the kernels that run there."""

from __future__ import annotations

from collections.abc import Callable

from opsetc.dtypes import item_size
from opsetc.graph import Node, Value
from opsetc.graph.nodes import describe
from opsetc.lowering.c_text import integer_type
from opsetc.lowering.driver import Driver, integer_array
from opsetc.lowering.kernels import Cookbook
from opsetc.lowering.memory import Weights
from opsetc.lowering.plan import Step
from opsetc.relay_ops.kernel.code import Kernel
from opsetc.relay_ops.kernel.tensor import Storage


class GpuDriver(Driver):
    WEIGHTS, PREPARE_OUTPUT = "opsetc_gpu_weights(context)", "opsetc_gpu_output"

    def __init__(self, cookbook: Cookbook, weights: Weights, label: str = "") -> None:
        super().__init__(cookbook, weights, label)
        self.gpu_kernels: dict[Kernel, int] = {}  # by their numbers; `kernels` holds the host's
        self.checks: list[str] = []  # the message for each flag
        self.staging_count = 0

    def _read(self, pointer: str, dtype: str, position: int = 0) -> str:
        value, size = self.c.variable("0", integer_type(dtype)), item_size(dtype)
        self.c.line(f"TRY(opsetc_gpu_read(context, &{value}, {pointer} + {position * size}, {size}));")
        return value

    def _write(self, pointer: str, dtype: str, value: str, position: int = 0) -> None:
        self.c.line(
            f"opsetc_gpu_write(context, {pointer} + {position * item_size(dtype)}, {value}, {item_size(dtype)});"
        )

    def _run(self, step: Step, pointer_of: Callable[[Value], str]) -> None:
        assert step.recipe and step.group
        if all(kernel.threads for kernel in step.recipe.kernels):
            super()._run(step, pointer_of)
            return
        pointers: dict[Storage, str] = {}
        results = []
        for index, storage in enumerate(x for x in step.recipe.storages if x.kind != "scratch"):
            value = storage.value and step.binding[storage.value]
            if storage.pack or (value and value.foldable and not value.node):
                pointers[storage] = (
                    f"({Driver.WEIGHTS} + {self._weights.add(value.array() if value else self._packed(step, storage))})"
                )
                continue
            is_result = value in step.node.outputs
            pointers[storage] = self.c.variable("0", "char *")
            size = self.c.dim(value.nbytes if value else storage.size * item_size(storage.dtype))
            source = pointer_of(value) if value and not is_result else "0"
            self.c.line(f"TRY(opsetc_gpu_stage(context, {index}, {source}, {size}, &{pointers[storage]}));")
            self.staging_count = max(self.staging_count, index + 1)
            if value and is_result:
                results.append(f"TRY(opsetc_gpu_unstage(context, {pointer_of(value)}, {pointers[storage]}, {size}));")
        for kernel in step.recipe.kernels:
            super()._launch(kernel, pointers, step.group.anchor)
        for line in results:
            self.c.line(line)

    def _launch(self, kernel: Kernel, pointers: dict[Storage, str], anchor: Node) -> None:
        flags = f"(opsetc_gpu_flags(context) + {len(self.checks)})"
        self.checks += [f"{describe(anchor.name, anchor.op.name)}: {message}" for message in kernel.messages]
        arguments = [f"(int64_t){flags if x.kind == 'flags' else pointers[x]}" for x in kernel.storages]
        arguments += [self.c.dim(atom.dim) for atom in kernel.atoms]
        number, blocks = self.gpu_kernels.setdefault(kernel, len(self.gpu_kernels)), self.c.dim(kernel.tasks)
        self.c.line(
            f"opsetc_gpu_launch(context, {len(self.launches)}, {number}, {integer_array(arguments)}, {blocks});"
        )
