"""The C of a single step of a run: room for its tensors, its constants, and the launches of its kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from opsetc.dtypes import Array, item_size
from opsetc.errors import ModelError
from opsetc.graph import Dim, Node, Value, dims
from opsetc.graph.nodes import Dims
from opsetc.graph.tracing import describe
from opsetc.lowering.c_text import Function, byte_count, integer_array, integer_literal, integer_type, string_literal
from opsetc.lowering.memory import ALIGNMENT, Arena, Block, Slots, Weights, aligned
from opsetc.lowering.plan import Step
from opsetc.lowering.traffic import bytes_moved
from opsetc.relay_ops.kernel.code import Kernel
from opsetc.relay_ops.kernel.tensor import Storage

SMALLEST_SHARE = 2000  # of `Kernel.work`: a thread that gets less costs more to wake than it saves (Zen 5)
MOST_SET_ASIDE = 64 << 20  # for a buffer whose size is bounded but not fixed, as are those of a detector's boxes


@dataclass(frozen=True)
class Place:
    """A tensor at run time, as C expressions."""

    pointer: str
    sizes: Sequence[str]


Memory: TypeAlias = Block | int  # in the arena, or a slot


class Launcher:
    def __init__(self, weights: Weights, label: str) -> None:
        self.c, self.arena, self.slots = Function(), Arena(), Slots()
        self.kernels: dict[Kernel, str] = {}
        self.launches: list[dict[str, Any]] = []  # what profiles say about each
        self.launched: list[Sequence[Kernel]] = []  # by each
        self.preparation = Function()  # run once, when the library's first context is made
        self.scratch_bytes = self.prepared_bytes = 0
        self._prepared: dict[tuple[object, ...], int] = {}  # offsets, by the storage and the constants behind it
        self.slot_bytes: dict[int, int] = defaultdict(int)  # set aside with a context, so that its runs need no more
        self._weights, self._label = weights, label
        self._loops = 0  # round the code that is being written
        self._swaps = 0  # counts the starts and ends of loops, which trade buffers between slots
        self._constants: dict[Value, str] = {}

    def _require(self, condition: str, message: str) -> None:
        self.c.line(f"REQUIRE({condition}, {string_literal(message)});")

    # Memory

    def _take(self, size: Dim) -> tuple[str, Memory]:
        if isinstance(size, int):
            block = self.arena.take(size)
            return self._in_arena(block), block
        slot = self.slots.take()
        self._expect(slot, size)
        if self.c.is_new((slot, size, self._swaps)):  # slots only grow, and each layer of a model asks for the same
            self._reserve(slot, self.c.dim(size))
        return f"slots[{slot}].data", slot

    def _in_arena(self, block: Block) -> str:
        return f"(arena + {block.offset})"

    def _in_weights(self, array: Array) -> str:
        return f"(weights + {self._weights.add(array)})"

    def _expect(self, slot: int, size: Dim) -> None:
        self.slot_bytes[slot] = max(self.slot_bytes[slot], set_aside(size))

    def _reserve(self, slot: int, size: str, kept: str = "0") -> str:
        self.c.line(f"TRY(opsetc_reserve(context, slots + {slot}, {size}, {kept}));")
        return f"slots[{slot}].data"

    def _give_back(self, memories: Sequence[Memory]) -> None:
        for memory in memories:
            self.arena.give_back(memory) if isinstance(memory, Block) else self.slots.give_back(memory)

    def _constant(self, value: Value) -> str:
        if value not in self._constants:
            self._constants[value] = self._in_weights(value.array())
        return self._constants[value]

    def _copy(self, destination: str, source: Place, dtype: str) -> None:
        self.c.line(f"opsetc_copy(context, {destination}, {source.pointer}, {byte_count(source.sizes, dtype)});")

    # Single integers

    def _read(self, pointer: str, dtype: str, position: int = 0) -> str:
        """An expression for an element of a tensor."""
        return f"(({integer_type(dtype)} *){pointer})[{position}]"

    def _write(self, pointer: str, dtype: str, value: str, position: int = 0) -> None:
        self.c.line(f"(({integer_type(dtype)} *){pointer})[{position}] = {value};")

    def _scalar(self, value: Value, pointer: str) -> str:
        """Like `_read`, which on a GPU must wait, but it spares that if the number is known anyway."""
        if value.foldable:
            return integer_literal(int(value.array().item()))
        return self.c.dim(value.ints()[0]) if isinstance(value.op, Dims) else self._read(pointer, value.dtype)

    # Kernels

    def _compute(self, step: Step, pointer_of: Callable[[Value], str]) -> None:
        if isinstance(step.node.op, Dims):
            (value,) = step.node.outputs
            for i, element in enumerate(value.ints()):
                self._write(pointer_of(value), value.dtype, self.c.dim(element), i)
            return
        if not (step.entry and step.group):
            raise ModelError(f"{step.node}: no template with the key {step.node.op.schedule!r} accepts it")
        self._run(step, pointer_of)
        anchor = step.group.anchor
        names = list(dict.fromkeys(node.name for node in (anchor, *step.group.nodes) if node.name))
        notes = step.entry.summary.to_json()
        notes["bytes"] = bytes_moved(step.group, step.entry.kernels)
        notes |= {"in_loop": True} if self._loops else {}
        self.launches.append({"nodes": names, "op": anchor.op.name, "output": str(step.node.outputs[0]), **notes})
        self.launched.append([kernel for kernel in step.entry.kernels if not kernel.is_preparation])

    def _run(self, step: Step, pointer_of: Callable[[Value], str]) -> None:
        assert step.entry and step.group
        pointers: dict[Storage, str] = {}
        temporaries = []
        for storage in step.entry.storages:
            if storage.value:
                pointers[storage] = pointer_of(step.binding[storage.value])
            elif storage.pack:
                pointers[storage] = self._in_weights(self._packed(step, storage))
            elif storage.kind == "temporary":
                pointers[storage], memory = self._take(storage.size * item_size(storage.dtype))
                temporaries.append(memory)
        for kernel in step.entry.kernels:
            if kernel.is_preparation:
                self._prepare(kernel, pointers, step.group.anchor)
            else:
                self._launch(kernel, pointers, step.group.anchor)
        self._give_back(temporaries)

    def _prepare(self, kernel: Kernel, pointers: dict[Storage, str], anchor: Node) -> None:
        """Layers that share their weights share what is made of them."""
        (storage,) = (x for x in kernel.storages if x not in pointers)
        key = (storage, *(pointers[x] for x in kernel.storages if x is not storage))
        is_new = key not in self._prepared
        pointers[storage] = f"(opsetc_prepared() + {self._prepared.setdefault(key, self.prepared_bytes)})"
        if is_new:
            self.prepared_bytes += aligned(int(storage.size) * item_size(storage.dtype))
            run, self.c = self.c, self.preparation
            self._launch(kernel, pointers, anchor)
            self.c = run

    @staticmethod
    def _packed(step: Step, storage: Storage) -> Array:
        assert storage.pack
        array = storage.pack(*(step.binding[source] for source in storage.sources))
        assert (array.size, array.dtype.name) == (storage.size, storage.dtype), f"{step.node}: wrongly packed"
        return array

    def _launch(self, kernel: Kernel, pointers: dict[Storage, str], anchor: Node) -> None:
        arguments = []
        scratch: Dim = 0
        for storage in kernel.storages:
            arguments.append(self.c.dim(scratch) if storage.kind == "scratch" else f"(int64_t){pointers[storage]}")
            if storage.kind == "scratch":
                scratch += dims.round_up(storage.size * item_size(storage.dtype), ALIGNMENT)
        arguments += [self.c.dim(atom.dim) for atom in kernel.atoms]
        self.scratch_bytes = max(self.scratch_bytes, set_aside(scratch))
        if not isinstance(scratch, int) and self.c.is_new(("scratch", scratch)):
            self.c.line(f"TRY(opsetc_reserve_scratch(context, {self.c.dim(scratch)}));")
        name = self.kernels.setdefault(kernel, f"opsetc_kernel_{len(self.kernels)}{self._label}")
        share = integer_literal(smallest_share(kernel))
        tasks = self.c.dim(kernel.tasks)
        call = (
            f"opsetc_launch(context, {len(self.launches)}, {name}_tasks, {integer_array(arguments)}, {tasks}, {share})"
        )
        if not kernel.messages:
            self.c.line(f"{call};")
            return
        status = self.c.variable(call)
        for number, message in enumerate(kernel.messages, 1):
            self._require(f"{status} != {number}", f"{describe(anchor.name, anchor.op.name)}: {message}")


def smallest_share(kernel: Kernel) -> int:
    """The fewest tasks that are worth a thread."""
    return max(round(SMALLEST_SHARE / max(kernel.work, 1)), 1)


def set_aside(size: Dim) -> int:
    """The bytes to take for a buffer when a context is made."""
    most = dims.bounds(size)[1]
    return max(most, 0) if isinstance(size, int) or most <= MOST_SET_ASIDE else 0
