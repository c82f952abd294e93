"""What a schedule is given: a group of fused nodes, the target, and access to the group's operands."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

from opsetc.dtypes import storage_type
from opsetc.graph import Dim, Node, Value, dims
from opsetc.relay_ops import Op
from opsetc.relay_ops.core.elementwise import Elementwise
from opsetc.relay_ops.core.movement import Concat, Transpose
from opsetc.relay_ops.core.shapes import static_ints
from opsetc.relay_ops.kernel import Code, Expr, Index, Operand, Tensor, broadcast_index, const, unravel
from opsetc.relay_ops.kernel.expr import Names
from opsetc.relay_ops.kernel.tensor import Int, contiguous_strides, dot
from opsetc.schedules.options import Options
from opsetc.schedules.template import Group, Pattern, Template
from opsetc.schedules.typical_sizes import typical

T = TypeVar("T")

SMALL_OUTPUT = 1 / 8  # of the L2 cache; its lines are likely to be there already

user_templates: list[Template] = []


def schedule(
    *keys: str,
    accepts: Callable[[Node], bool] = lambda node: True,
    inlines_producers: bool = False,
    has_epilogue: bool = False,
    absorbs: Callable[[Node, int, Node], bool] = lambda anchor, position, producer: False,
) -> Callable[[Callable[[Site], None]], Callable[[Site], None]]:
    """Register a template of your own for CPUs, as `Pattern` describes. The latest that accepts a node takes it."""

    def register(write: Callable[[Site], None]) -> Callable[[Site], None]:
        user_templates.append(Template(Pattern(keys, accepts, inlines_producers, has_epilogue, absorbs), write))
        return write

    return register


Setting: TypeAlias = dict[str, Any]  # an algorithm's parameters by name, with its name under `algorithm`


@dataclass(frozen=True)
class Choice:
    """What a tunable template chose, and could have."""

    workload: str  # names it in tuning records
    setting: Setting
    is_tuned: bool
    candidates: Callable[[], list[tuple[Setting, float]]]  # with their estimated cycles, the untuned one first


@dataclass(frozen=True)
class Summary:
    """What a template tells profiles and the tuner."""

    algorithm: str | None = None
    flops: int | None = None
    choice: Choice | None = None

    def to_json(self) -> dict[str, Any]:
        """As a library's description has it."""
        if not self.choice:
            return {key: x for key, x in (("algorithm", self.algorithm), ("flops", self.flops)) if x is not None}
        about = {"workload": self.choice.workload, "flops": self.flops, "algorithm": self.algorithm}
        return about | {"tuned": self.choice.is_tuned, "parameters": self.choice.setting}


class Answer(NamedTuple):
    question: Callable[[Value], object]
    constant: Value
    answer: object


class Site:
    def __init__(self, group: Group, code: Code, options: Options) -> None:
        self.group, self.code, self.options, self.cpu = group, code, options, options.cpu
        self.anchor, self._members = group.anchor, set(group.nodes)
        self.placed: dict[Value, Tensor] = {}  # operands that live in a thread's own buffers, in a chain of groups
        self.summary = Summary()
        self.prefetches_stores = True
        self.answers: list[Answer] = []

    def of_stage(self, stage: Group) -> Site:
        """The site of one group of this chain."""
        site = Site(stage, self.code, self.options)
        site.answers = self.answers
        return site

    def ask(self, question: Callable[[Value], T], constant: Value) -> T:
        """The one way for a template to depend on what a large constant holds.

        Another group shares the kernels only if its own constants give the same answers.
        """
        self.answers.append(Answer(question, constant, answer := question(constant)))
        return answer

    @property
    def op(self) -> Any:
        return self.anchor.op

    @property
    def outputs(self) -> list[Tensor]:
        return [self.memory(value) for value in self.group.outputs]

    def write_program(self) -> None:
        """The template of an op that brings its own loops."""
        self.op.program(self.code, self.outputs, *map(self.tensor, self.anchor.inputs))

    def memory(self, value: Value) -> Tensor:
        return self.placed[value] if value in self.placed else self.code.operand(value)

    def is_fused(self, value: Value) -> bool:
        return value.node in self._members

    def operand(self, value: Value) -> Operand:
        if not self.is_fused(value):
            if value.foldable and value.size == 1:
                return Operand(value.type, value, lambda index: const(value.array().ravel()[0], value.dtype))
            return self.memory(value)
        if isinstance(value.op, Elementwise):
            return Operand(value.type, value, lambda index: self._broadcast_element(value, index))
        assert value.node
        return Operand(value.type, value, lambda index: self.compute(value.node, index))  # type: ignore[arg-type]

    def compute(self, node: Node, index: Index) -> Any:
        assert isinstance(node.op, Op)
        return node.op.compute(index, node.outputs[0].type, *map(self.operand, node.inputs))

    def _broadcast_element(self, value: Value, index: Index) -> Expr:
        return self.elementwise(value, lambda x: self.operand(x)[broadcast_index(index, x.shape, value.shape)])

    def elementwise(self, value: Value, read: Callable[[Value], Expr]) -> Expr:
        """`value` from the fused element-wise ops behind it, each evaluated once. `read` gives their operands."""
        known: dict[Value, Expr] = {}
        names = Names()

        def visit(x: Value) -> Expr:
            if x not in known:
                is_inner = self.is_fused(x) and isinstance(x.op, Elementwise)
                known[x] = names.add(x.op.scalar(*map(visit, x.inputs)) if is_inner else read(x))  # type: ignore[union-attr]
            return known[x]

        return names.around(visit(value))

    def tensor(self, value: Value) -> Tensor:
        """An operand in memory, seen through any transpose that the anchor has absorbed."""
        if self.is_fused(value):
            assert isinstance(value.op, Transpose)
            return self.tensor(value.inputs[0]).transposed(static_ints(value.inputs[1]) or ())
        return self.memory(value)

    def parts(self, value: Value) -> list[Tensor]:
        """An operand as tensors that follow each other along its last axis."""
        is_joined = self.is_fused(value) and isinstance(value.op, Concat)
        return [self.tensor(part) for part in (value.inputs if is_joined else [value])]

    # The epilogue. It sees the anchor's output as a matrix: its last axis gives the columns, and all others the rows.

    @cached_property
    def _finished(self) -> Value:
        """The result of the element-wise part of the epilogue. Only a view and a transpose may follow it."""
        value = self.group.outputs[0]
        while value.node is not self.anchor and not isinstance(value.op, Elementwise):
            value = value.inputs[0]
        return value

    @cached_property
    def epilogue_cost(self) -> int:
        """Roughly the instructions that the epilogue spends on one vector."""
        return self.elementwise(self._finished, lambda x: Expr.variable(storage_type(x.dtype))).cost

    def store(self, row: Int, column: Int, result: Expr) -> None:
        """Apply the epilogue to adjacent results in one row, and store them."""
        finished = self._finish(result, lambda x: self._beside(x, row, column, result.lanes))
        self.outputs[0].store(self._output_offset(row, column), finished.broadcast(result.lanes))

    def store_rows(self, row: Int, result: Expr) -> None:
        """The same for results that run on through several short rows. They may end within one, which must exist."""
        columns, lanes = int(self._finished.shape[-1]), result.lanes
        rows = range(-(-lanes // columns))

        def read(x: Value) -> Expr:
            if x.shape == self._finished.shape and not self.is_fused(x):
                return self.memory(x).load(row * columns, lanes)
            if x.size == 1:
                return self._beside(x, row, 0, 1)
            if x.size == x.shape[-1]:
                return self._beside(x, 0, 0, columns).shuffle([lane % columns for lane in range(lanes)])
            first, *others = (self._beside(x, row + i, 0, columns).broadcast(columns) for i in rows)
            return first.shuffle(range(lanes), *others)

        finished = self.code.let(self._finish(result, read).broadcast(lanes))
        if self.group.outputs[0] is self._finished:
            self.outputs[0].store(row * columns, finished)
            return
        for i in range(lanes // columns):
            self.outputs[0].store(
                self._output_offset(row + i, 0), finished.shuffle(range(i * columns, (i + 1) * columns))
            )

    def _finish(self, result: Expr, read: Callable[[Value], Expr]) -> Expr:
        return self.elementwise(self._finished, lambda x: result if x.node is self.anchor else read(x))

    def _beside(self, x: Value, row: Int, column: Int, lanes: int) -> Expr:
        """What the epilogue reads of its operand `x` for those results."""
        if x.size == 1:
            return self.operand(x)[[0] * x.rank]
        if self.is_fused(x):
            return self._vectors_of(x, lanes)[[*unravel(row, x.shape[:-1]), column]]
        start = self._row_offset(x, row)
        return self.memory(x).load(start) if x.shape[-1] == 1 else self.memory(x).load(start + column, lanes)

    def _row_offset(self, x: Value, row: Int) -> Int:
        whole = self._finished.shape
        padded = (1,) * (len(whole) - x.rank) + x.shape
        if padded[:-1] == whole[:-1]:
            return row * x.shape[-1]
        return dot(broadcast_index(unravel(row, whole[:-1]), padded[:-1], whole[:-1]), contiguous_strides(padded))

    def _vectors_of(self, value: Value, lanes: int) -> Operand:
        """An operand that gives `lanes` adjacent elements, through fused ops that leave the last axis alone."""
        if not self.is_fused(value):
            return Operand(value.type, value, lambda index: self.memory(value).vector(index, lanes))
        op, (first, *others) = value.op, value.inputs
        assert isinstance(op, Op)
        operands = [self._vectors_of(first, lanes), *map(self.operand, others)]
        return Operand(value.type, value, lambda index: op.compute(index, value.type, *operands))  # type: ignore[arg-type,return-value]

    def prefetch_for_store(self, row: Int, column: Int) -> None:
        """Start loading the cache lines that `store` will need for that position."""
        is_small = typical(self.group.outputs[0].nbytes) <= self.cpu.l2_bytes * SMALL_OUTPUT
        if is_small or self.group.outputs[0] in self.placed or not self.prefetches_stores:
            return
        self.code.prefetch(self.outputs[0], self._output_offset(row, column), level=1, write=True)
        shape = self._finished.shape
        for node in self.group.nodes[self.group.nodes.index(self.anchor) + 1 :]:
            for x in node.inputs:
                if x.shape == shape and not self.is_fused(x) and isinstance(node.op, Elementwise):
                    self.code.prefetch(self.memory(x), row * shape[-1] + column, level=1)

    def _output_offset(self, row: Int, column: Int) -> Int:
        (output,), columns = self.group.outputs, self._finished.shape[-1]
        if output is self._finished:
            return row * columns + column
        scattered = scattered_layout(output, columns)
        assert scattered
        parts = (
            dot(unravel(position, [size for size, _ in axes]), [stride for _, stride in axes])
            for position, axes in zip((row, column), scattered)
        )
        return sum(parts, 0)


Axes: TypeAlias = list[tuple[Dim, Dim]]  # sizes, and strides in the output


def scattered_layout(transposed: Value, columns: Dim) -> tuple[Axes, Axes] | None:
    """Where a matrix's rows and columns end up when it is viewed as a transpose's input, if the view parts them."""
    order, shape = static_ints(transposed.inputs[1]), transposed.inputs[0].shape
    cut = next((axis for axis in range(len(shape)) if dims.product(shape[axis:]) == columns), None)
    if not order or cut is None:
        return None
    strides = dict(zip(order, contiguous_strides(transposed.shape)))

    def merged(positions: range) -> Axes:
        axes: Axes = []
        for size, stride in ((shape[i], strides[i]) for i in positions if shape[i] != 1):
            continues = axes and axes[-1][1] == size * stride
            axes.append((axes.pop()[0] * size if continues else size, stride))
        return axes

    return merged(range(cut)), merged(range(cut, len(shape)))
