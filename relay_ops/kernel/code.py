"""Writing TIR statements with Python's own `for` and `with`.

    for row in code.parallel(rows):
        total = code.variable(0.0)
        for column in code.loop(columns):
            with code.when(x[row, column] > 0):
                total.set(total + x[row, column])
        out[row] = total

A Python loop body runs once, to record the statements. Each top-level `parallel` loop becomes one kernel, and so does
each stretch of sequential code between them. Only operands and temporaries carry data from one kernel to the next.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from opsetc.dtypes import Array, storage_type
from opsetc.graph import Dim, Value, dims
from opsetc.graph.dims import Atom
from opsetc.relay_ops.kernel.dialect import Dialect, ir
from opsetc.relay_ops.kernel.expr import Expr, Scalar, Slot, const, lift, select, tirx
from opsetc.relay_ops.kernel.tensor import Int, Storage, Tensor, unravel
from opsetc.relay_ops.kernel.writer import Writer, current_writer

UNKNOWN_TRIPS = 64  # assumed for a loop whose length is not a constant, when estimating work
FAIL_FUNCTION = "opsetc_fail"  # in the runtime: records a message's number and returns 0


@dataclass(frozen=True, eq=False)
class Kernel:
    """The function `f(*storages, *atoms, status, first_task, end_task)`."""

    function: Any
    storages: tuple[Storage, ...]
    atoms: tuple[Atom, ...]
    tasks: Dim  # independent of each other, so threads share them out
    work: float  # a rough count of instructions in one task
    messages: tuple[str, ...]  # of the checks that can fail, numbered from 1
    threads: int = 0  # on a GPU, of the block that runs each task
    is_preparation: bool = False  # it runs once, and not in every run


class Variable(Expr):
    """A mutable scalar or vector. An expression that uses it reads the value that it has when the statement runs."""

    __slots__ = ("cell",)

    def __init__(self, cell: Tensor, lanes: int) -> None:
        super().__init__(cell.load(0, lanes).tir, storage_type(cell.dtype), lanes)
        self.cell, self.cost = cell, 1

    def set(self, value: Scalar) -> None:
        self.cell.store(0, lift(value, self.cell.dtype).broadcast(self.lanes))


class Code(Writer):
    has_statements = True

    def __init__(self, dialect: Dialect | None = None) -> None:
        super().__init__(dialect)
        self.kernels: list[Kernel] = []
        self._storages: dict[Any, Storage] = {}  # by TIR buffer
        self._operands: dict[Value, Tensor] = {}
        self._atoms: dict[Atom, Any] = {}
        self._status = tirx.Var("status", "handle")
        self._task_range = Expr.variable("int64", name="first_task"), Expr.variable("int64", name="end_task")
        self._locals: list[Storage]
        self._start_kernel()

    @classmethod
    @contextmanager
    def writing(cls, *arguments: Any) -> Iterator[Self]:
        code = cls(*arguments)
        with code._in_use():
            yield code
            code._finish_kernel(1)

    # Memory

    def operand(self, value: Value) -> Tensor:
        if value not in self._operands:
            self._operands[value] = self._tensor(Storage("operand", value.dtype, value=value), value.shape)
        return self._operands[value]

    def packed(self, shape: Sequence[int], dtype: str, pack: Callable[..., Array], *sources: Tensor) -> Tensor:
        """A constant that `pack` makes at compile time from the arrays of constant operands."""
        values = (source.value for source in sources if source.value)
        return self.packed_value(shape, dtype, lambda *given: pack(*(x.array() for x in given)), *values)

    def packed_value(self, shape: Sequence[int], dtype: str, pack: Callable[..., Array], *values: Value) -> Tensor:
        """Likewise from the constants themselves, whose floats may then never be worked out."""
        return self._tensor(Storage("packed", dtype, dims.product(shape), pack=pack, sources=values), shape)

    def table(self, array: Array) -> Tensor:
        return self.packed(array.shape, array.dtype.name, lambda: array)

    def prepared(self, shape: Sequence[int], dtype: str) -> Tensor:
        """A constant that the library does not store. One kernel fills it, inside `preparing`, from packed ones."""
        return self._tensor(Storage("prepared", dtype, dims.product(shape)), shape)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """What is written inside runs once, when the library's first context is made."""
        self._finish_kernel(1)
        first, waiting, self._locals = len(self.kernels), self._locals, []
        yield
        self._finish_kernel(1)
        self._locals = waiting  # those declared ahead of any statement are for the kernel that follows
        self.kernels[first:] = [replace(kernel, is_preparation=True) for kernel in self.kernels[first:]]

    def temporary(self, shape: Sequence[Dim], dtype: str) -> Tensor:
        """Uninitialised memory that all threads and all of this code's kernels share."""
        return self._tensor(Storage("temporary", dtype, dims.product(shape)), shape)

    def scratch(self, shape: Sequence[Dim], dtype: str) -> Tensor:
        """Uninitialised memory of which each thread has its own, within one kernel."""
        return self._tensor(Storage("scratch", dtype, dims.product(shape)), shape)

    def local(self, shape: Sequence[int], dtype: str) -> Tensor:
        """A small uninitialised array on the stack, or in registers if all its indices are constants."""
        tensor = self._tensor(Storage("local", dtype, dims.product(shape)), shape)
        self._locals.append(tensor.storage)
        return tensor

    def variable(self, initial: Scalar, dtype: str | None = None) -> Variable:
        value = lift(initial, dtype)
        variable = Variable(self.local([value.lanes], dtype or value.dtype), value.lanes)
        variable.set(value)
        return variable

    def either(self, condition: Expr, first: Tensor, second: Tensor) -> Tensor:
        """A read-only view with the layout of `first`, of one of two tensors that this kernel does not write."""
        view = self._tensor(Storage("view", first.dtype), [0]).view(first.shape, first.strides)
        chosen = select(condition, *(Expr(tirx.reinterpret("uint64", x.address()), "uint64") for x in (first, second)))
        pointer = tirx.Var("pointer", view.storage.buffer.data.ty)
        self._emit(tirx.Bind(pointer, tirx.reinterpret(pointer.ty, chosen.tir)), chosen)
        self._blocks[-1].append(tirx.DeclBuffer(view.storage.buffer, data=pointer))
        return view

    # Statements

    def let(self, value: Scalar) -> Expr:
        """Evaluate `value` here and now."""
        value = lift(value)
        if value.cost == 0 or value.literal is not None:
            return value
        slot = Slot(value.dtype, value.lanes)
        self._emit(slot.assignment(value)[-1], value)
        return slot

    def index(self, value: Int) -> Int:
        """Like `let`, but numbers and dims stay as they are."""
        return self.let(value) if isinstance(value, Expr) else value

    def check(self, condition: Expr, message: str) -> None:
        """Unless `condition` holds, leave the kernel and end the run with an error."""
        with self.when(~condition):
            self._blocks[-1] += [tirx.Evaluate(self.failure(message).tir), tirx.Return(tirx.IntImm("int32", 0))]

    def failure(self, message: str) -> Expr:
        self._messages.append(message)
        call = tirx.call_extern("int32", FAIL_FUNCTION, self._status, len(self._messages))
        return Expr(call, "int32", risky=True)

    def prefetch(self, tensor: Tensor, offset: Int, level: int = 2, write: bool = False) -> None:
        """Start bringing an element into the cache of that level. It is harmless if `offset` is out of range."""
        call = tirx.call_llvm_intrin("void", "llvm.prefetch", tensor.address(offset), int(write), 4 - level, 1)
        self._blocks[-1].append(tirx.Evaluate(call))

    def import_llvm(self, source: str) -> None:
        """Make the functions of that LLVM IR available to `call_pure_extern`, which then inlines them."""
        nothing = tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.donothing"))
        self._blocks[-1].append(tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(source), nothing))

    def break_loop(self) -> None:
        self._blocks[-1].append(tirx.Evaluate(tirx.break_loop()))

    @contextmanager
    def when(self, condition: Scalar) -> Iterator[None]:
        test = lift(condition, "bool")
        with self._block() as body:
            yield
        self._emit(tirx.IfThenElse(test.tir, _sequence(body), None), test)

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other side of the `when` just before."""
        branch = self._blocks[-1].pop()
        with self._block() as body:
            yield
        self._blocks[-1].append(tirx.IfThenElse(branch.condition, branch.then_case, _sequence(body)))

    @contextmanager
    def repeat_while(self, condition: Expr, trips: int = UNKNOWN_TRIPS) -> Iterator[None]:
        """`trips` is only for estimating the work."""
        with self._block(trips) as body:
            yield
            self._emit(None, condition)
        self._emit(tirx.While(condition.tir, _sequence(body)), condition)

    @contextmanager
    def outlined(self) -> Iterator[None]:
        """Make the statements a function of their own, so that their inner loops have all the registers."""
        outer, self._locals = self._locals, []
        with self._block() as body:
            yield
        function = _sequence([*_allocations(self._locals), *body])
        self._locals = outer
        self._blocks[-1].append(tirx.AttrStmt(0, "compute_scope", ir.StringImm("stage"), function))
        # TVM leaves its debug location inside the new function until it meets another statement.
        self._blocks[-1].append(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.donothing")))

    def loop(self, first: Int, end: Int | None = None, unroll: bool = False) -> Iterator[Int]:
        """Like `range`. The bounds are evaluated once."""
        first, end = (0, first) if end is None else (first, end)
        first = self.index(first)
        trips = self.index(end - first)
        if isinstance(trips, int) and trips <= 1:
            yield from [first] * trips
            return
        counter = Expr.variable("int64", name="i")
        with self._block(trips if isinstance(trips, int) else UNKNOWN_TRIPS) as body:
            yield counter + first
        kind = tirx.ForKind.UNROLLED if unroll and isinstance(trips, int) else tirx.ForKind.SERIAL
        extent = lift(trips).astype("int64").tir
        self._blocks[-1].append(tirx.For(counter.tir, tirx.IntImm("int64", 0), extent, kind, _sequence(body)))

    def grid(self, *extents: Int, unroll: bool = False) -> Iterator[tuple[Int, ...]]:
        """Nested loops."""
        if not extents:
            yield ()
            return
        for i in self.loop(extents[0], unroll=unroll):
            for rest in self.grid(*extents[1:], unroll=unroll):
                yield (i, *rest)

    def task_length(self, most: int) -> int:
        """How many adjacent elements, up to `most`, one task should take."""
        return most

    def parallel(self, count: Dim) -> Iterator[Int]:
        """A loop whose iterations may run on different threads. It must be at the top level."""
        for (task,) in self.parallel_grid(count):
            yield task

    def parallel_grid(self, *extents: Dim) -> Iterator[tuple[Int, ...]]:
        assert len(self._blocks) == 1, "a parallel loop cannot be inside another statement"
        self._finish_kernel(1)
        tasks = dims.product(extents)
        if tasks == 1:
            yield (0,) * len(extents)
        elif tasks != 0:
            for task in self.loop(*self._task_range):
                yield tuple(map(self.index, unravel(self.index(task), extents)))
            self._work /= UNKNOWN_TRIPS
        self._finish_kernel(tasks)

    # Assembling kernels

    def _tensor(self, storage: Storage, shape: Sequence[Dim]) -> Tensor:
        self._storages[storage.buffer] = storage
        return Tensor(storage, shape, self._emit)

    def bind_atom(self, atom: Atom) -> Any:
        if atom not in self._atoms:
            self._atoms[atom] = tirx.Var("dim", "int64")
        return self._atoms[atom]

    def slot(self, dtype: str, lanes: int) -> Any:
        storage = Storage("local", dtype, lanes)
        self._locals.append(storage)
        return storage.buffer

    def _emit(self, statement: Any, *operands: Expr) -> None:
        """Add `statement`, after what its operands need. With None, add only that."""
        self._blocks[-1] += {needed: None for operand in operands for needed in operand.prelude}
        if statement is not None:
            self._blocks[-1].append(statement)
            # LLVM vectorises most scalar loops.
            self._work += self._trips * (operands[-1].cost + 1) / (8 if operands[-1].lanes == 1 else 4)

    @contextmanager
    def _block(self, trips: int = 1) -> Iterator[list[Any]]:
        self._blocks.append([])
        self._trips *= trips
        yield self._blocks[-1]
        self._trips //= trips
        self._blocks.pop()

    def _start_kernel(self) -> None:
        self._blocks: list[list[Any]] = [[]]
        self._locals = []
        self._messages: list[str] = []
        self._work, self._trips = 0.0, 1

    def _finish_kernel(self, tasks: Dim) -> None:
        assert len(self._blocks) == 1, "a loop was left with Python's `break`, `continue` or `return`"
        if not self._blocks[0]:
            return
        self.kernels.append(self._assemble(_sequence([*_allocations(self._locals), *self._blocks[0]]), tasks))
        self._start_kernel()

    def _assemble(self, body: Any, tasks: Dim) -> Kernel:
        fixed = [self._status, *(bound.tir for bound in self._task_range)]
        storages, atoms = self._used_in(body, fixed)
        pointers, declared = self._declared(storages, body)
        parameters = [*pointers, *(self._atoms[atom] for atom in atoms), *fixed]
        function = tirx.PrimFunc(parameters, declared, const(0, "int32").tir.ty)
        return Kernel(function, storages, atoms, tasks, self._work, tuple(self._messages))

    def _used_in(self, body: Any, others: Sequence[Any]) -> tuple[tuple[Storage, ...], tuple[Atom, ...]]:
        """What `body` needs from its caller, beside the variables `others`."""
        free = set(tirx.analysis.undefined_vars(body, others))
        storages = tuple(storage for buffer, storage in self._storages.items() if buffer in free)
        atoms = tuple(atom for atom, variable in self._atoms.items() if variable in free)
        assert len(free) == len(storages) + len(atoms) and all(
            x.kind not in ("local", "shared", "view") for x in storages
        ), "a variable is used outside the loop, branch or kernel in which it was made"
        return storages, atoms

    @staticmethod
    def _declared(storages: Sequence[Storage], body: Any) -> tuple[list[Any], Any]:
        """A pointer for each of `storages`, and `body` with their buffers declared on those."""
        pointers = [tirx.Var(storage.kind, storage.buffer.data.ty) for storage in storages]
        declarations = [tirx.DeclBuffer(storage.buffer, data=pointer) for storage, pointer in zip(storages, pointers)]
        return pointers, _sequence([*declarations, body])


def checked(condition: Expr, value: Expr, message: str) -> Expr:
    """`value`, evaluated only if the scalar `condition` holds. Otherwise it is 0, and the run ends with an error."""
    return select(condition, value, current_writer().failure(message).astype(value.dtype))


def _allocations(storages: Sequence[Storage]) -> list[Any]:
    # Without the note, TVM's own lowering would take even a register tile from its runtime's allocator.
    on_stack = {"disable_lower_builtin": tirx.const(1)}
    return [tirx.AllocBuffer(storage.buffer, annotations=on_stack) for storage in storages]


def _sequence(statements: Sequence[Any]) -> Any:
    return tirx.stmt_seq(*statements) if statements else tirx.Evaluate(0)
