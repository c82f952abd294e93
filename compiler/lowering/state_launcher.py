"""The C of the steps that read, replace or grow a variable."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable

from opsetc.dtypes import item_size
from opsetc.graph import Dim, Node, Value, require
from opsetc.graph.tracing import named
from opsetc.lowering.c_text import byte_count, integer_array, string_literal
from opsetc.lowering.launcher import Launcher, Place, set_aside
from opsetc.lowering.memory import ALIGNMENT, Block, Weights
from opsetc.relay_ops.core.state import AppendState, LoadState, ReadState, StateSizes, StoreState


class StateLauncher(Launcher):
    def __init__(self, weights: Weights, label: str) -> None:
        super().__init__(weights, label)
        self.variables: dict[str, int] = {}
        # What a context sets aside when it is made, so that static variables allocate nothing in a run.
        self.variable_bytes: dict[str, int] = defaultdict(int)
        self.state_grows = self.grows_in_place = False
        self._variable_types: dict[str, tuple[int, str]] = {}

    def _from_state(self, node: Node, allocate: Callable[[Value], str]) -> list[Place]:
        op, value = node.op, node.outputs[0]
        assert isinstance(op, LoadState | ReadState | StateSizes)
        variable = self._variable(op.variable_id)
        sizes = [f"{variable}->value.shape[{axis}]" for axis in range(value.rank)]
        if isinstance(op, StateSizes):
            self.state_grows = True
            own = [f"({variable}->is_set ? {size} : 0)" if axis in op.axes else "0" for axis, size in enumerate(sizes)]
            return [Place(self._in_arena(Block(0, ALIGNMENT)), own)]
        self._load(op.variable_id, value, op.shape if isinstance(op, LoadState) else value.shape)
        pointer = f"{variable}->value.memory.data"
        if isinstance(op, ReadState) and op.growing_axis is not None:
            pointer, self.grows_in_place = allocate(value), True
            arguments = f"{variable}, {value.rank}, {item_size(value.dtype)}, {op.growing_axis}, {pointer}"
            self.c.line(f"opsetc_pack(context, {arguments});")
        is_set, _kept_for_good = self._take(1)
        self._write(is_set, "bool", f"{variable}->is_set")
        return [Place(pointer, sizes), Place(is_set, [])]

    def _scalar(self, value: Value, pointer: str) -> str:
        if isinstance(value.op, LoadState | ReadState) and value.index == 1:
            return f"{self._variable(value.op.variable_id)}->is_set"
        return super()._scalar(value, pointer)

    def _store_state(self, node: Node, source: Place) -> str:
        assert isinstance(node.op, StoreState)
        (value,) = node.inputs
        self._note_type(node.op.variable_id, value)
        variable, size = self._variable(node.op.variable_id), byte_count(source.sizes, value.dtype)
        arguments = f"{variable}, {value.rank}, {integer_array(source.sizes)}, {source.pointer}, {size}"
        condition = f"if ({source.sizes[0]}) " if node.op.skips_empty_batch else ""
        self.c.line(f"{condition}TRY(opsetc_store(context, {arguments}));")
        return f"{variable}->next.memory.data"

    def _grow_state(self, node: Node, place_of: Callable[[Value], Place]) -> str:
        """Makes room for what an `AppendState` writes, and gives the pointer."""
        op, (new, lengths, *positions), (buffer,) = node.op, node.inputs, node.outputs
        assert isinstance(op, AppendState)
        variable, size = self._variable(op.variable_id), item_size(new.dtype)
        before, after = (op.resized(new, length) for length in lengths.ints())
        self._load(op.variable_id, buffer, before)
        self.grows_in_place = True
        arguments = f"{new.rank}, {self._list(after)}, {size}, {op.axis}, {self.c.dim(buffer.shape[op.axis])}"
        self.c.line(f"TRY(opsetc_grow(context, {variable}, {arguments}));")
        for x in positions if new.size != 0 else ():
            listed, count = place_of(x).pointer, self.c.dim(new.shape[op.axis])
            self.c.line(f"TRY(opsetc_back_up(context, {variable}, (int64_t *){listed}, {count}, {size}));")
        return f"{variable}->value.memory.data"

    def _load(self, name: str, value: Value, shape: Iterable[Dim]) -> None:
        """Checks the variable against the sizes that are not -1."""
        self._note_type(name, value)
        arguments = f"{self._variable(name)}, {value.rank}, {self._list(shape)}, {item_size(value.dtype)}"
        self.c.line(f"TRY(opsetc_load(context, {arguments}, {string_literal(f'variable {name!r}')}));")

    def _note_type(self, name: str, value: Value) -> None:
        with named(name, "variable"):
            known = self._variable_types.setdefault(name, (value.rank, value.dtype))
            require(known == (value.rank, value.dtype), f"is used as {value}, and with another rank or type")
        self.variable_bytes[name] = max(self.variable_bytes[name], set_aside(value.nbytes))

    def _variable(self, name: str) -> str:
        return f"(variables + {self.variables.setdefault(name, len(self.variables))})"

    def _list(self, shape: Iterable[Dim]) -> str:
        return integer_array([*map(self.c.dim, shape)])
