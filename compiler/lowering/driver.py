"""Generates the C function that runs a model: it works out sizes, checks them, and launches the kernels in order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

from opsetc.graph import Dim, Graph, Node, Value, dims
from opsetc.graph.nodes import Assert
from opsetc.graph.tracing import Check, describe
from opsetc.lowering.c_text import byte_count, integer_array, string_literal
from opsetc.lowering.kernel_cache import KernelCache
from opsetc.lowering.launcher import Memory, Place
from opsetc.lowering.memory import Block, Weights
from opsetc.lowering.plan import Plan
from opsetc.lowering.state_launcher import StateLauncher
from opsetc.progress import tracked
from opsetc.relay_ops.core.control_flow import CHANGING_PIECE, Branch, Repeat
from opsetc.relay_ops.core.shapes import View
from opsetc.relay_ops.core.state import AppendState, LoadState, ReadState, StateSizes, StoreState

SIZES_SHOWN = 4  # in the message of a check that fails

Destination: TypeAlias = Callable[[Sequence[str]], str]  # makes room for a result with these sizes; gives the pointer


class Driver(StateLauncher):
    PREPARE_OUTPUT = "opsetc_output"  # as C

    def __init__(self, kernel_cache: KernelCache, weights: Weights, label: str = "") -> None:
        super().__init__(weights, label)
        self.swapped_slots: set[int] = set()
        self.has_loops = False
        self._kernel_cache = kernel_cache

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
        plan = Plan(graph, self._kernel_cache)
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
            elif isinstance(node.op, LoadState | ReadState | StateSizes):
                places = self._from_state(node, allocate)
            else:
                if isinstance(node.op, View):
                    pointers[node.outputs[0]] = place_of(node.inputs[0]).pointer
                elif isinstance(node.op, StoreState):
                    pointers[node.outputs[0]] = self._store_state(node, place_of(node.inputs[0]))
                else:
                    self._check_shapes([*step.reads, *node.outputs], checked)
                    if isinstance(node.op, AppendState):
                        pointers[node.outputs[0]] = self._grow_state(node, place_of)
                    else:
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
            condition, message = self.c.dim(check.condition), failure_message(node, check)
            symbols = sorted(dims.symbols(check.condition), key=lambda atom: atom.serial)
            if shown := [atom for atom in symbols if atom.label.strip("?")][:SIZES_SHOWN]:
                # Only `form` is a format, so a name from a model stays text.
                form = f'"%s, where {" and ".join(["%s is %lld"] * len(shown))}"'
                sizes = ", ".join(f"{string_literal(x.label)}, (long long){self.c.dim(x.dim)}" for x in shown)
                arguments = f"context, OPSETC_CHECK_FAILED, {form}, {string_literal(message)}, {sizes}"
                self.c.line(f"if (!({condition})) return opsetc_report({arguments});")
            else:
                self._require(condition, message)

    def _check_shapes(self, values: Sequence[Value], checked: set[Sequence[Dim]]) -> None:
        """With two dynamic axes, having its memory does not show that a shape is sane: one of them may be 0."""
        for value in values:
            if sum(not isinstance(dim, int) for dim in value.shape) > 1 and value.shape not in checked:
                checked.add(value.shape)
                arguments = f"{value.rank}, {integer_array(self._sizes(value))}, {self.c.dim(value.size)}"
                self.c.line(f"TRY(opsetc_check_shape(context, {arguments}));")

    # Subgraphs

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
        self.has_loops = True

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
            c.line("TRY(opsetc_check_interrupt(context));")
            self._write(counter, "int64", iteration)
            arguments = [Place(counter, []), *(place for place, _ in current), *inputs[2 + count :]]
            self._loops += 1
            self._swaps += 1
            self._graph(node.op.body, arguments, destinations)
            self._loops -= 1
            self._swaps += 1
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


def failure_message(node: Node, check: Check) -> str:
    where = f"node {node.name!r}" if isinstance(node.op, Assert) else describe(node.name, node.op.name)
    return f"{where}: {check.message}" if node.name else check.message
