"""Generates the C function that runs a model: it works out sizes, checks them, and launches the kernels in order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from opsetc.dtypes import Array, item_size
from opsetc.graph import Dim, Graph, Node, Value, dims, require
from opsetc.graph.nodes import Assert, Check, Dims, describe, named
from opsetc.lowering.c_text import Function, byte_count, integer_literal, integer_type, string_literal
from opsetc.lowering.kernels import Cookbook
from opsetc.lowering.memory import ALIGNMENT, Arena, Block, Slots, Weights
from opsetc.lowering.plan import Plan, Step
from opsetc.lowering.traffic import bytes_moved
from opsetc.progress import tracked
from opsetc.relay_ops.control_flow import CHANGING_PIECE, Branch, Repeat
from opsetc.relay_ops.kernel.code import Kernel
from opsetc.relay_ops.kernel.tensor import Storage
from opsetc.relay_ops.shapes import View
from opsetc.relay_ops.state import LoadState, StoreState

SMALLEST_SHARE = 2000  # of `Kernel.work`: a thread that gets less costs more to wake than it saves (Zen 5)
MOST_SET_ASIDE = 64 << 20  # for a buffer whose size is bounded but not fixed, as are those of a detector's boxes


@dataclass(frozen=True)
class Place:
    """A tensor at run time, as C expressions."""

    pointer: str
    sizes: Sequence[str]


Destination: TypeAlias = Callable[[Sequence[str]], str]  # makes room for a result with these sizes; gives the pointer
Memory: TypeAlias = Block | int  # in the arena, or a slot


class Driver:
    WEIGHTS, PREPARE_OUTPUT = "weights", "opsetc_output"  # as C

    def __init__(self, cookbook: Cookbook, weights: Weights, label: str = "") -> None:
        self.c, self.arena, self.slots = Function(), Arena(), Slots()
        self.kernels: dict[Kernel, str] = {}
        self.launches: list[dict[str, Any]] = []  # what profiles say about each
        self.launched: list[Sequence[Kernel]] = []  # by each
        self.variables: dict[str, int] = {}
        self.scratch_bytes = 0
        # What a context sets aside when it is made, so that static loops and variables allocate nothing in a run.
        self.slot_bytes: dict[int, int] = defaultdict(int)
        self.variable_bytes: dict[str, int] = defaultdict(int)
        self.swapped_slots: set[int] = set()
        self._cookbook, self._weights, self._label = cookbook, weights, label
        self._loops = 0  # round the code that is being written
        self._constants: dict[Value, str] = {}
        self._variable_types: dict[str, tuple[int, str]] = {}

    def write_model(self, graph: Graph, input_names: Sequence[str]) -> None:
        arguments = []
        for i, (name, value) in enumerate(zip(input_names, graph.parameters)):
            arguments.append(Place(f"DATA(inputs[{i}])", [f"inputs[{i}].shape[{axis}]" for axis in range(value.rank)]))
            for axis, (dim, size) in enumerate(zip(value.shape, arguments[-1].sizes)):
                low, high = dims.bounds(dim)
                if (atom := dims.as_atom(dim)) and not self.c.is_bound(atom):
                    self.c.bind(atom, size)
                elif atom:
                    low = high = self.c.dim(dim)  # type: ignore[assignment]
                what = string_literal(f"axis {axis} of input {name!r}" + (f" ({dim})" if atom and atom.name else ""))
                self.c.line(f"TRY(opsetc_check_size(context, {size}, {low}, {high}, {what}));")

        def output(i: int) -> Destination:
            def prepare(sizes: Sequence[str]) -> str:
                self.c.line(f"TRY({self.PREPARE_OUTPUT}(context, {i}, outputs, {integer_array(sizes)}));")
                return f"DATA(outputs[{i}])"

            return prepare

        self._graph(graph, arguments, [output(i) for i in range(len(graph.results))])

    def _graph(self, graph: Graph, arguments: Sequence[Place], destinations: Sequence[Destination | None]) -> None:
        """A result without a destination is dropped."""
        plan = Plan(graph, self._cookbook)
        pointers = {value: place.pointer for value, place in zip(graph.parameters, arguments)}
        for value, place in zip(graph.parameters, arguments):
            self._learn(plan, value, place)
        self._check(plan, None)

        direct = {plan.owner_of(value): i for i, value in reversed(list(enumerate(graph.results)))}
        written: set[int] = set()
        checked: set[Sequence[Dim]] = set()
        expiring: dict[int, list[Memory]] = defaultdict(list)

        def allocate(value: Value) -> str:
            # A view's sizes may hang on what is computed later, and then its result is copied at the end.
            destination = destinations[direct[value]] if value in direct else None
            if destination and all(map(self.c.is_bound, dims.symbols(*graph.results[direct[value]].shape))):
                written.add(direct[value])
                return destination(self._sizes(graph.results[direct[value]]))
            pointer, memory = self._take(value.nbytes)
            expiring[plan.last_step[value]].append(memory)
            return pointer

        def place_of(value: Value) -> Place:
            return Place(pointers[value] if value in pointers else self._constant(value), self._sizes(value))

        for position, step in enumerate(tracked(plan.steps, "packing weights", len(plan.steps))):
            node = step.node
            if isinstance(node.op, Branch | Repeat):
                write = self._branch if isinstance(node.op, Branch) else self._repeat
                places, memories = write(node, [*map(place_of, node.inputs)])
                for value, memory in zip(node.outputs, memories):
                    expiring[plan.last_step[value]].append(memory)
            elif isinstance(node.op, LoadState):
                places = self._load_state(node.op, node.outputs[0])
            else:
                if isinstance(node.op, View):
                    pointers[node.outputs[0]] = place_of(node.inputs[0]).pointer
                elif isinstance(node.op, StoreState):
                    pointers[node.outputs[0]] = self._store_state(node, place_of(node.inputs[0]))
                else:
                    self._check_shapes([*step.reads, *node.outputs], checked)
                    pointers.update({value: allocate(value) for value in node.outputs})
                    self._compute(step, lambda value: place_of(value).pointer)
                places = [*map(place_of, node.outputs)]
            for value, place in zip(node.outputs, places):
                pointers[value] = place.pointer
                self._note_result(plan, value, place)
            self._give_back(expiring.pop(position, []))

        for i, (value, destination) in enumerate(zip(graph.results, destinations)):
            if destination and i not in written:
                self._copy(destination(self._sizes(value)), place_of(value), value.dtype)
        self._give_back(expiring.pop(len(plan.steps), []))

    # Sizes and checks

    def _sizes(self, value: Value) -> list[str]:
        return [self.c.dim(dim) for dim in value.shape]

    def _note_result(self, plan: Plan, value: Value, place: Place) -> None:
        self._learn(plan, value, place)
        self._check(plan, value)

    def _learn(self, plan: Plan, value: Value, place: Place) -> None:
        for atom in plan.symbols[value]:
            assert atom.source
            if atom.source.is_element:
                self.c.bind(atom, self._read(place.pointer, value.dtype, atom.source.position))
            elif not self.c.is_bound(atom):
                self.c.bind(atom, place.sizes[atom.source.position])

    def _check(self, plan: Plan, value: Value | None) -> None:
        for node, check in plan.checks[value]:
            self._require(self.c.dim(check.condition), failure_message(node, check))

    def _check_shapes(self, values: Sequence[Value], checked: set[Sequence[Dim]]) -> None:
        """With two open axes, having its memory does not show that a shape is sane: one of them may be 0."""
        for value in values:
            if sum(not isinstance(dim, int) for dim in value.shape) > 1 and value.shape not in checked:
                checked.add(value.shape)
                arguments = f"{value.rank}, {integer_array(self._sizes(value))}, {self.c.dim(value.size)}"
                self.c.line(f"TRY(opsetc_check_shape(context, {arguments}));")

    def _require(self, condition: str, message: str) -> None:
        self.c.line(f"REQUIRE({condition}, {string_literal(message)});")

    # Memory

    def _take(self, size: Dim) -> tuple[str, Memory]:
        if isinstance(size, int):
            block = self.arena.take(size)
            return f"(arena + {block.offset})", block
        slot = self.slots.take()
        self._expect(slot, size)
        return self._reserve(slot, self.c.dim(size)), slot

    def _expect(self, slot: int, size: Dim) -> None:
        self.slot_bytes[slot] = max(self.slot_bytes[slot], _set_aside(size))

    def _reserve(self, slot: int, size: str, kept: str = "0") -> str:
        self.c.line(f"TRY(opsetc_reserve(context, slots + {slot}, {size}, {kept}));")
        return f"slots[{slot}].data"

    def _give_back(self, memories: Sequence[Memory]) -> None:
        for memory in memories:
            self.arena.give_back(memory) if isinstance(memory, Block) else self.slots.give_back(memory)

    def _constant(self, value: Value) -> str:
        if value not in self._constants:
            self._constants[value] = f"({self.WEIGHTS} + {self._weights.add(value.array())})"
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
        assert step.recipe and step.group, f"{step.node} has no schedule"
        self._run(step, pointer_of)
        anchor = step.group.anchor
        names = list(dict.fromkeys(node.name for node in (anchor, *step.group.nodes) if node.name))
        notes = {key: note for key, note in step.recipe.notes.items() if not callable(note)}
        notes["bytes"] = bytes_moved(step.group, step.recipe.storages)
        notes |= {"in_loop": True} if self._loops else {}
        self.launches.append({"nodes": names, "op": anchor.op.name, "output": str(step.node.outputs[0]), **notes})
        self.launched.append(step.recipe.kernels)

    def _run(self, step: Step, pointer_of: Callable[[Value], str]) -> None:
        assert step.recipe and step.group
        pointers: dict[Storage, str] = {}
        temporaries = []
        for storage in step.recipe.storages:
            if storage.value:
                pointers[storage] = pointer_of(step.binding[storage.value])
            elif storage.pack:
                pointers[storage] = f"({self.WEIGHTS} + {self._weights.add(self._packed(step, storage))})"
            elif storage.kind == "temporary":
                pointers[storage], memory = self._take(storage.size * item_size(storage.dtype))
                temporaries.append(memory)
        for kernel in step.recipe.kernels:
            self._launch(kernel, pointers, step.group.anchor)
        self._give_back(temporaries)

    @staticmethod
    def _packed(step: Step, storage: Storage) -> Array:
        assert storage.pack
        array = storage.pack(*(step.binding[source].array() for source in storage.sources))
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
        self.scratch_bytes = max(self.scratch_bytes, _set_aside(scratch))
        if not isinstance(scratch, int):
            self.c.line(f"TRY(opsetc_reserve_scratch(context, {self.c.dim(scratch)}));")
        name = self.kernels.setdefault(kernel, f"opsetc_kernel_{len(self.kernels)}{self._label}")
        share = integer_literal(max(round(SMALLEST_SHARE / max(kernel.work, 1)), 1))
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

    # Subgraphs and state

    def _branch(self, node: Node, inputs: Sequence[Place]) -> tuple[list[Place], list[Memory]]:
        assert isinstance(node.op, Branch)
        places, memories, destinations = [], [], []
        for value in node.outputs:
            pointer, memory = self._take(value.nbytes) if value.is_static else ("", self.slots.take())
            places.append(Place(pointer or f"slots[{memory}].data", [self.c.variable("0") for _ in value.shape]))
            memories.append(memory)
            destinations.append(self._into(places[-1], memory, value.dtype))
        condition = self._scalar(node.inputs[0], inputs[0].pointer)
        for opening, body in ((f"if ({condition})", node.op.then_body), ("else", node.op.else_body)):
            with self.c.block(opening):
                self._graph(body, inputs[1:], destinations)
        return places, memories

    def _into(self, place: Place, memory: Memory, dtype: str) -> Destination:
        """A destination that also records the sizes in the variables of `place`."""

        def prepare(sizes: Sequence[str]) -> str:
            for variable, size in zip(place.sizes, sizes):
                self.c.line(f"{variable} = {size};")
            return place.pointer if isinstance(memory, Block) else self._reserve(memory, byte_count(sizes, dtype))

        return prepare

    def _repeat(self, node: Node, inputs: Sequence[Place]) -> tuple[list[Place], list[Memory]]:
        assert isinstance(node.op, Repeat)
        c, count = self.c, node.op.carried

        def in_slot(sizes: Sequence[str]) -> tuple[Place, int]:
            slot = self.slots.take()
            return Place(f"slots[{slot}].data", [c.variable(size) for size in sizes]), slot

        def collect(place: Place, slot: int, dtype: str) -> Destination:
            def prepare(sizes: Sequence[str]) -> str:
                for variable, size in zip(place.sizes[1:], sizes):
                    self._require(f"{iteration} == 0 || {variable} == {size}", f"{node}: {CHANGING_PIECE}")
                    c.line(f"{variable} = {size};")
                kept = c.variable(byte_count([iteration, *sizes], dtype))
                return f"({self._reserve(slot, f'dim_add({kept}, {byte_count(sizes, dtype)})', kept)} + {kept})"

            return prepare

        iteration, condition = c.variable("0"), node.op.body.results[0]
        trips, go_on = (c.variable(self._scalar(x, place.pointer)) for x, place in zip(node.inputs[:2], inputs))
        (counter, counter_memory), (verdict, verdict_memory) = self._take(8), self._take(1)
        current = [in_slot(place.sizes) for place in inputs[2 : 2 + count]]
        following = [in_slot(place.sizes) for place in inputs[2 : 2 + count]]
        stacks = [
            in_slot([c.dim(dim) if all(map(c.is_bound, dims.symbols(dim))) else "0" for dim in value.shape])
            for value in node.outputs[count:]
        ]
        self.swapped_slots.update(slot for _, slot in current + following)
        for (_, slot), value in zip(current + stacks, node.outputs):
            self._expect(slot, value.nbytes)
        for (place, slot), initial, value in zip(current, inputs[2:], node.outputs):
            self._copy(self._into(place, slot, value.dtype)(initial.sizes), initial, value.dtype)
        destinations: list[Destination | None] = [None if condition.foldable else lambda sizes: verdict]
        destinations += [self._into(place, slot, value.dtype) for (place, slot), value in zip(following, node.outputs)]
        destinations += [
            collect(place, slot, value.dtype) for (place, slot), value in zip(stacks, node.outputs[count:])
        ]
        with c.block(f"for (; {go_on} && ({trips} == -1 || {iteration} < {trips}); {iteration}++)"):
            self._write(counter, "int64", iteration)
            arguments = [Place(counter, []), *(place for place, _ in current), *inputs[2 + count :]]
            self._loops += 1
            self._graph(node.op.body, arguments, destinations)
            self._loops -= 1
            goes_on = int(condition.array().item()) if condition.foldable else self._read(verdict, "bool")
            c.line(f"{go_on} = {goes_on};")
            for (old, old_slot), (new, new_slot) in zip(current, following):
                c.line(f"swap_slots(slots + {old_slot}, slots + {new_slot});")
                for variable, size in zip(old.sizes, new.sizes):
                    c.line(f"{variable} = {size};")
        for place, _ in stacks:
            c.line(f"{place.sizes[0]} = {iteration};")
        self._give_back([counter_memory, verdict_memory, *(slot for _, slot in following)])
        return [place for place, _ in current + stacks], [slot for _, slot in current + stacks]

    def _variable(self, name: str, value: Value) -> str:
        with named(name, "variable"):
            known = self._variable_types.setdefault(name, (value.rank, value.dtype))
            require(known == (value.rank, value.dtype), f"is used as {value}, and with another rank or type")
        self.variable_bytes[name] = max(self.variable_bytes[name], _set_aside(value.nbytes))
        return f"(variables + {self.variables.setdefault(name, len(self.variables))})"

    def _load_state(self, op: LoadState, value: Value) -> list[Place]:
        variable = self._variable(op.variable_id, value)
        shape = integer_array([str(size) for size in op.shape])
        name = string_literal(f"variable {op.variable_id!r}")
        self.c.line(f"TRY(opsetc_load(context, {variable}, {value.rank}, {shape}, {item_size(op.dtype)}, {name}));")
        sizes = [f"{variable}->value.shape[{axis}]" for axis in range(value.rank)]
        is_set, _kept_for_good = self._take(1)
        self._write(is_set, "bool", f"{variable}->is_set")
        return [Place(f"{variable}->value.memory.data", sizes), Place(is_set, [])]

    def _store_state(self, node: Node, source: Place) -> str:
        assert isinstance(node.op, StoreState)
        (value,) = node.inputs
        variable = self._variable(node.op.variable_id, value)
        size = byte_count(source.sizes, value.dtype)
        shape = integer_array(source.sizes)
        self.c.line(f"TRY(opsetc_store(context, {variable}, {value.rank}, {shape}, {source.pointer}, {size}));")
        return f"{variable}->next.memory.data"


def _set_aside(size: Dim) -> int:
    """The bytes to take for a buffer when a context is made."""
    most = dims.bounds(size)[1]
    return max(most, 0) if isinstance(size, int) or most <= MOST_SET_ASIDE else 0


def failure_message(node: Node, check: Check) -> str:
    where = f"node {node.name!r}" if isinstance(node.op, Assert) else describe(node.name, node.op.name)
    return f"{where}: {check.message}" if node.name else check.message


def integer_array(elements: Sequence[str]) -> str:
    return f"(int64_t[]){{{', '.join(elements) or '0'}}}"
