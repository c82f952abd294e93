"""Writing kernels for a GPU: blocks of threads, and the memory and barriers that a block shares."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opsetc.dtypes import item_size
from opsetc.graph import Dim, dims
from opsetc.relay_ops.kernel import Code, Expr, Scalar, Tensor, lift, unravel
from opsetc.relay_ops.kernel.code import Kernel
from opsetc.relay_ops.kernel.dialect import ir, tirx
from opsetc.relay_ops.kernel.tensor import Int, Storage
from opsetc.schedules.gpu.dialect import CDialect, call
from opsetc.schedules.typical_sizes import typical
from opsetc.targets import Gpu

QUAD = 4  # 32-bit elements in the widest load or store
NARROW_LIMIT = 1 << 30  # in tensors of fewer elements, positions and their sums fit an i32
WARP = 32
SMALLEST_BLOCK = 64
WIDEST_GATHER = 16  # partial results that a thread reads from shared memory in one round


def widened(index: Sequence[Int]) -> tuple[Int, ...]:
    """With 64 bits, as the ops' computes and programs take it."""
    return tuple(i.astype("int64") if isinstance(i, Expr) else i for i in index)


class GpuCode(Code):
    """A kernel is `f(*storages, *their byte offsets if on OpenCL, *atoms)`, and a task is a block of threads.

    If `is_narrow`, indices have 32 bits, which halves their cost, and a tensor too large for it raises OverflowError.
    """

    def __init__(self, gpu: Gpu, is_narrow: bool, has_float64: bool = False) -> None:
        self.gpu, self.index_type = gpu, "int32" if is_narrow else "int64"
        self._block_number, self._thread = (Expr.variable("int32", name=name) for name in ("block", "thread"))
        self._flags: Tensor | None
        self._offsets: dict[Storage, Expr] = {}
        self._scratch_sizes: dict[Storage, Dim] = {}  # for one thread
        super().__init__(CDialect(f"u{self.index_type}", has_float64))

    @property
    def thread(self) -> Expr:
        """The number of this thread within its block."""
        return self._thread.astype(self.index_type)

    # Kernels

    def blocks(self, *extents: Dim, threads: int, resident: int = 0) -> Iterator[list[Int]]:
        """A kernel with a block for each index of `extents`.

        Unless it is told how many to keep `resident` on a core, NVRTC may spill registers to make room for another.
        """
        assert len(self._blocks) == 1, "a kernel cannot be inside another statement"
        self._finish_kernel(1)
        self._threads, self._resident = threads, resident
        yield self.indices(self._block_number.astype(self.index_type), extents)
        self._finish_kernel(dims.product(extents))

    def each(self, *extents: Dim, threads: int | None = None) -> Iterator[list[Int]]:
        """A kernel with a thread for each index of `extents`. Adjacent threads go along the last axis."""
        count = dims.product(extents)
        if count == 0:
            return
        is_few = typical(count) < self.gpu.cores * self.gpu.most_threads  # small blocks then reach more cores
        threads = threads or (SMALLEST_BLOCK if is_few else self.gpu.most_threads)
        for _ in self.blocks(dims.ceildiv(count, threads), threads=threads):
            position = self.let(self._position(threads))
            with self.when(position < count):
                yield self.indices(position, extents)

    def parallel_grid(self, *extents: Dim) -> Iterator[tuple[Int, ...]]:
        return map(widened, self.each(*extents))

    def task_length(self, most: int) -> int:
        return 1

    def indices(self, position: Int, extents: Sequence[Int]) -> list[Int]:
        return [0 if n == 1 else self.index(i) for i, n in zip(unravel(position, extents), extents)]

    def counting(self, end: Dim, unroll: bool = False) -> Iterator[Int]:
        """Like `loop`, with a counter of the type of indices."""
        return map(self.narrow, self.loop(end, unroll=unroll))

    def narrow(self, counter: Int) -> Int:
        return counter.astype(self.index_type) if isinstance(counter, Expr) else counter

    def opaque(self, index: Int) -> Expr:
        """An index that NVRTC must not take apart, so that constants added to it go into the instructions that use it.

        It would otherwise add each to the part that a loop leaves alone, and spend a register and an addition on it.
        """
        value = lift(index, self.index_type)
        return self.let(Expr(call("opsetc_opaque", value.dtype, value.tir), value.dtype, 1, [value]))

    # Memory

    def shared(self, shape: Sequence[int], dtype: str) -> Tensor:
        """Uninitialised memory that the threads of a block share."""
        tensor = self._tensor(Storage("shared", dtype, dims.product(shape)), shape)
        self._locals.append(tensor.storage)
        return tensor

    def scratch(self, shape: Sequence[Dim], dtype: str) -> Tensor:
        tensor = self.temporary(shape, dtype)
        self._scratch_sizes[tensor.storage] = tensor.size
        return tensor.view(shape, None, self._position(self._block_size).astype("int64") * tensor.size)

    def words(self, narrow: Tensor, dtype: str = "int32") -> Tensor:
        """The bits of an operand of 8 or 16, in elements of 32. Its last axis must be packed, and fill whole words."""
        count = 4 // item_size(narrow.dtype)
        whole = self._tensor(Storage("operand", dtype, value=narrow.value), [narrow.size // count])
        return whole.view([*narrow.shape[:-1], narrow.shape[-1] // count])

    def read(self, tensor: Tensor, offset: Int, count: int) -> list[Expr]:
        """One element, or a quad from an `offset` that is a multiple of four."""
        cells = self.local([count], tensor.dtype)
        self.move(cells, 0, tensor, offset, count)
        return [cells[i] for i in range(count)]

    def read_matrices(self, shared: Tensor, offset: Int) -> list[Expr]:
        """PTX's `ldmatrix`, by a whole warp. Lane 8m + r names a quad, whose word t becomes word m of lane 4r + t."""
        cells = self.local([QUAD], shared.dtype)
        self.perform("opsetc_load_matrices", tirx.address_of(cells.element(0)), tirx.address_of(shared.element(offset)))
        return [cells[i] for i in range(QUAD)]

    def write(self, tensor: Tensor, offset: Int, values: Sequence[Expr]) -> None:
        """The reverse of `read`."""
        self.move(tensor, offset, self.holding(values, tensor.dtype), 0, len(values))

    def holding(self, values: Sequence[Scalar], dtype: str) -> Tensor:
        cells = self.local([len(values)], dtype)
        for i, value in enumerate(values):
            cells[i] = value
        return cells

    def move(self, target: Tensor, to: Int, source: Tensor, start: Int, count: int) -> None:
        if count == QUAD and item_size(source.dtype) <= 4:
            self.perform(
                "opsetc_move_quad", *(tirx.address_of(x.element(i)) for x, i in ((target, to), (source, start)))
            )
            return
        for i in range(count):
            target.store(to + i, source.load(start + i))

    def copy_async(self, target: Tensor, to: Int, source: Tensor, start: Int, count: int, exists: Scalar) -> None:
        """Start moving one word or a quad to shared memory, or zeros unless it `exists`."""
        addresses = [tirx.address_of(x.element(i)) for x, i in ((target, to), (source, start))]
        size = self.let(lift(exists, "bool").astype("int32") * (4 * count))
        # Windows overlap, so they are worth keeping in the L1 cache. Packed weights are read once by a block.
        kind = "word" if count == 1 else "quad_once" if source.storage.kind == "packed" else "quad"
        self.perform(f"opsetc_copy_{kind}", *addresses, size.tir)

    def commit_copies(self) -> None:
        """End a group of asynchronous copies, which may be empty."""
        if self.gpu.copies_async:
            self.perform("opsetc_commit_copies")

    def wait_for_copies(self, but: int) -> None:
        """Wait for this thread's groups of copies, `but` for so many of the latest."""
        if self.gpu.copies_async:
            self.perform("opsetc_wait_for_copies", but)

    # Working together

    def perform(self, function: str, *arguments: Any) -> None:
        """Call a function of the prelude for its effect, with arguments that are TIR."""
        self._blocks[-1].append(tirx.Evaluate(tirx.call_extern("void", function, *arguments)))

    def barrier(self) -> None:
        """Every thread of the block must come here."""
        self.perform("opsetc_barrier")

    @contextmanager
    def when_all(self, condition: Expr) -> Iterator[None]:
        """A branch that may hold barriers, since all threads of the block agree on `condition`.

        It ends in one. PoCL would otherwise let the first thread decide the later branches for all.
        """
        with self.when(condition):
            yield
            self.barrier()

    def across(self, value: Expr, merge: Callable[[Expr, Expr], Expr], team: int, spacing: int = 1) -> Expr:
        """`value` merged over each `team` threads that are `spacing` apart. Both are powers of two.

        Every thread of the block must come here, and gets its team's result. To come again takes a barrier.
        """
        return self.each_across([value], merge, team, spacing)[0]

    def each_across(
        self, values: Sequence[Expr], merge: Callable[[Expr, Expr], Expr], team: int, spacing: int = 1
    ) -> Sequence[Expr]:
        """`across` for several values of one type, which share its barriers."""
        totals, distance, span, dtype = [self.variable(x) for x in values], spacing, team * spacing, values[0].dtype
        wide = dtype if item_size(dtype) >= 4 else "int32"
        while distance < min(span, self.gpu.warp):
            for total in totals:
                other = tirx.call_extern(wide, "opsetc_exchange", total.astype(wide).tir, distance)
                total.set(merge(total, self.let(Expr(other, wide, 1, [total]).astype(dtype))))
            distance *= 2
        while distance < span:
            cells, count = self.shared([len(totals), self._threads], dtype), min(span // distance, WIDEST_GATHER)
            for n, total in enumerate(totals):
                cells[n, self.thread] = total
            self.barrier()
            first = self.let(self.thread - self.thread // distance % count * distance)
            for n, total in enumerate(totals):
                total.set(cells[n, first])
                for i in range(1, count):
                    total.set(merge(total, cells[n, first + i * distance]))
            distance *= count
        return totals

    # Checks

    def check(self, condition: Expr, message: str) -> None:
        with self.when(~condition):
            self._blocks[-1].append(tirx.Evaluate(self.failure(message).tir))
            self.perform("opsetc_leave")

    def failure(self, message: str) -> Expr:
        """It sets the message's flag, which the host reads before it next trusts a result."""
        self._flags = self._flags or self._tensor(Storage("flags", "uint8"), [0])
        flag = tirx.address_of(self._flags.element(len(self._messages)))
        self._messages.append(message)
        return Expr(tirx.call_extern("int32", "opsetc_fail", flag), "int32", risky=True)

    # Assembling kernels

    def finish(self) -> None:
        """Make a kernel of any sequential code that has been written since the last."""
        self._finish_kernel(1)

    @property
    def _block_size(self) -> Expr:
        return Expr(tirx.call_pure_extern("int32", "opsetc_block_size"), "int32")

    def _position(self, threads: Int) -> Expr:
        return self._block_number.astype(self.index_type) * threads + self.thread

    def _tensor(self, storage: Storage, shape: Sequence[Dim]) -> Tensor:
        tensor = super()._tensor(storage, shape)
        if self.index_type == "int32" and not (tensor.is_static and dims.certain(tensor.size < NARROW_LIMIT)):
            raise OverflowError
        if self.gpu.api == "cuda" or storage.kind in ("local", "shared"):
            return tensor
        # OpenCL's pointers are whole buffers, and every tensor is a part of one.
        self._offsets[storage] = Expr.variable("int64", name="offset")
        return tensor.view(shape, None, self._offsets[storage] // item_size(storage.dtype))

    def _start_kernel(self) -> None:
        super()._start_kernel()
        self._threads, self._resident = 1, 0
        self._flags = None

    def _assemble(self, body: Any, tasks: Dim) -> Kernel:
        for variable, tag, extent in (
            (self._thread, "threadIdx.x", self._threads),
            (self._block_number, "blockIdx.x", 2**31 - 1),
        ):
            bound = tirx.IterVar(ir.Range(0, extent), variable.tir, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(bound, "thread_extent", lift(extent, "int32").tir, body)
        storages, atoms = self._used_in(
            body, [x.tir for x in (self._thread, self._block_number, *self._offsets.values())]
        )
        for storage in (x for x in storages if x in self._scratch_sizes):
            needed = self._scratch_sizes[storage] * tasks * self._threads
            storage.size = dims.maximum(storage.size, needed)
        pointers, declared = self._declared(storages, body)
        offsets = [self._offsets[x].tir for x in storages if x in self._offsets]
        function = tirx.PrimFunc([*pointers, *offsets, *(self._atoms[atom] for atom in atoms)], declared)
        if self._resident:
            function = function.with_attr("tirx.launch_bounds_min_blocks_per_sm", self._resident)
        return Kernel(function, storages, atoms, tasks, self._work, tuple(self._messages), self._threads)
